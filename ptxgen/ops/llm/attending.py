"""What the attention operations share: their options, their queries, and their results."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ptxgen.errors import InputError
from ptxgen.formats.schemes import MAX_EXTENT
from ptxgen.kernels.attention.options import Options
from ptxgen.kernels.launch import Launch
from ptxgen.kernels.llm.limits import require_number, require_size
from ptxgen.ops import tracing
from ptxgen.ops.call import Call, Given, named_buffers
from ptxgen.ops.homes import ALIGNMENT, IN_NUMPY
from ptxgen.ops.llm.kv_cache import F32, KvCache
from ptxgen.ops.strided import strided
from ptxgen.ops.tuning import choice_for

_options = lru_cache(maxsize=1024)(Options)


class Scoring(NamedTuple):
    """How logits become weights, as the operations' arguments of these names say."""

    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: Any = None
    return_lse: bool = False

    @property
    def is_plain(self) -> bool:
        return self.window is None and self.softcap is None and self.sinks is None and not self.return_lse


def _in_f32(call: Call, sinks: Given, heads: int) -> Any:
    sinks.require((heads,), sinks.dtype)
    if sinks.dtype == F32:
        return sinks
    if sinks.home is IN_NUMPY and sinks.dtype.kind in "fiV":
        return call.given("sinks", sinks.value.astype(np.float32))
    if sinks.home.is_torch and sinks.value.is_floating_point():
        return call.given("sinks", sinks.value.float())
    raise InputError(f"sinks must be float32 here, not {sinks.dtype}.")


class Attending:
    """One call's arguments and result. Make it within the call, launch with `run`, and end with `result`.

    `shape` is that of the result, `[..., heads, head]`. `fields` are those of `Options` that the operation decides.
    """

    def __init__(
        self, call: Call, cache: KvCache, shape: tuple[int, ...], scoring: Scoring, out: Any, **fields: Any
    ) -> None:
        (*_, heads, head), (scale, window, softcap, sinks, return_lse) = shape, scoring
        self.arguments, of_cache = cache.arguments(changed="rope" in fields)
        flags = {"windowed": window is not None, "capped": softcap is not None, "sinks": sinks is not None}
        self.options = _options(
            heads=heads, head=head, dtype=call.first.half, lse=bool(return_lse), **flags, **of_cache, **fields
        )
        self.arguments |= {
            "scale": None if scale is None else require_number("scale", scale, 2.0**-100, 2.0**100),
            "window": None if window is None else require_size("window", window, MAX_EXTENT),
            "softcap": None if softcap is None else require_number("softcap", softcap, 2.0**-20, 2.0**60),
            "sinks": None if sinks is None else _in_f32(call, call.given("sinks", sinks), heads),
            "lse": call.empty(shape[:-1], F32) if return_lse else None,
        }
        self._call, self.arguments["out"] = call, call.output(shape, call.first.dtype, out)

    def take_queries(self, *axes: str) -> None:
        """Add the call's first array as the queries, whose axes before the last have these names."""
        q = strided(self._call, self._call.first, align=ALIGNMENT, wide=(0,) * (axes[0] == "batch"))
        strides = dict.fromkeys(["batch", "token"], 0) | dict(zip(axes, q.strides, strict=True))
        self.arguments |= {f"q_{axis}_stride": stride // 2 for axis, stride in strides.items()}
        self.arguments |= {"q": q.span, "q_map": q.array}

    def run(self, launch: Launch, tune: bool = False, **more: Any) -> None:
        """Launch the record's fastest known candidate. With `tune`, a GPU first times them."""
        call, arguments = self._call, named_buffers(self.arguments | more)
        choice = choice_for(call.device, launch)
        if tune:
            choice.tune(arguments, call.home)
        choice.runner(arguments, call.home)

    def result(self) -> Any:
        out, lse = self._call.give(self.arguments["out"]), self.arguments["lse"]
        return out if lse is None else (out, self._call.give(lse))


def fake_results(q: Any, return_lse: bool, **_: Any) -> list[Any]:
    """Empty tensors in the shapes of an operator's results."""
    return [q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=tracing.torch_dtype("f32"))][: 1 + return_lse]


def as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple) else [result]


def traced_result(tensors: list[Any], out: Any) -> Any:
    """What an operation returns for its operator's tensors."""
    return tracing.into(out, tensors[0]) if len(tensors) == 1 else (tracing.into(out, tensors[0]), tensors[1])
