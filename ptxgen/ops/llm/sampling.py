"""Choosing tokens."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from ptxgen.errors import InputError
from ptxgen.formats.schemes import MAX_EXTENT
from ptxgen.kernels.llm import launches
from ptxgen.ops import tracing
from ptxgen.ops.call import U32, Call, Shape
from ptxgen.ops.launching import chip_of
from ptxgen.ops.replays import replayed
from ptxgen.ops.tracing import Tensor, is_traced, torch_op
from ptxgen.runtime import foreign
from ptxgen.runtime.device import Device

_TORCH_DTYPES = {"seed": "int64", "temperature": "float32", "top_k": "int32", "top_p": "float32"}


class Sampling(NamedTuple):
    """The settings of `sample`. Each is one number, or an array with one for each row."""

    seed: Any = 0
    temperature: Any = 0.0
    top_k: Any = 0
    top_p: Any = 1.0


@replayed
def argmax(logits: Any, *, out: Any = None, device: Device | str | None = None) -> Any:
    """Return the index of the largest logit along the last axis, as int32.

    Of equal logits it is the first. NaN counts as the largest, as in torch.
    """
    if is_traced(logits):
        return tracing.into(out, tracing.trace("argmax", device, logits))
    return choose(logits, None, None, out, device)


@replayed
def sample(
    logits: Any,
    *,
    seed: Any,
    step: Any = 0,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """Draw an index along the last axis from `softmax(logits / temperature)`, and return it as int32.

    Only the `top_k` likeliest tokens are kept, and of those the fewest that hold `top_p` of their probability. A
    `top_k` of 0 keeps all, and a temperature of 0 gives `argmax`.

    Each setting is one number, or an array with one for each row. A draw follows from the seed, the row's `step` and
    the row's number. With a seed for each row, the row's number plays no part.
    """
    settings = Sampling(seed, temperature, top_k, top_p)
    if not is_traced(logits):
        return choose(logits, step, settings, out, device)
    torch, shape = sys.modules["torch"], logits.shape[:-1]
    step = tracing.counts(logits, step, shape)
    if not any(isinstance(x, torch.Tensor | list | tuple) for x in settings):
        return tracing.into(out, tracing.trace("sample", device, logits, step, *settings))
    arrays = [
        torch.as_tensor(value, dtype=getattr(torch, dtype), device=logits.device)
        if isinstance(value, torch.Tensor | list | tuple)
        else None
        for value, dtype in zip(settings, _TORCH_DTYPES.values(), strict=True)
    ]
    plain = [
        value if array is None else usual for value, array, usual in zip(settings, arrays, Sampling(), strict=True)
    ]
    return tracing.into(out, tracing.trace("sample_rows", device, logits, step, *plain, arrays))


def choose(
    logits: Any, step: Any, settings: Sampling | None, out: Any, device: Device | str | None, advance: int = 0
) -> Any:
    """`sample`, or without settings `argmax`. The kernel adds `advance` to each of `step`, in place."""
    logits = (call := Call("logits", logits, device)).first
    *outer, vocabulary = logits.with_axes("...", "vocabulary")
    shape, sms, problem = tuple(outer), chip_of(call.device).sms, (math.prod(outer), vocabulary, logits.floats)
    launch = (launches.sample_rows if settings else launches.best_argmax)(*problem, advance, sms)
    with call:
        arguments = _arguments(call, settings, shape) if settings else {}
        steps = call.counts("step", step, shape, MAX_EXTENT) if settings or advance else None
        tokens = call.output(shape, "s32", out)
        unsigned = tokens.view(sys.modules["torch"].uint32 if hasattr(tokens, "is_cuda") else U32)
        if launch.params.get("split"):
            call.run(launches.best_argmax(*problem, 0, sms), tokens=unsigned, logits=logits)
        call.run(launch, tokens=unsigned, logits=logits, positions=steps, **arguments)
        return call.give(tokens)


def _arguments(call: Call, settings: Sampling, shape: Shape) -> dict[str, Any]:
    """The kernel's arguments for the settings. Values on the host are checked; the kernel bounds those on a device."""
    numbers, arrays, by_row = Sampling()._asdict(), {}, 0
    for bit, (name, value) in enumerate(settings._asdict().items()):
        if isinstance(value, str) or not (hasattr(value, "__len__") or foreign.is_array(value)):
            numbers[name] = value
            continue
        if (given := call.given(name, value)).shape != shape:
            raise InputError(f"{name} must be one number, or an array of {shape}; not of {given.shape}.")
        wanted, by_row = np.dtype(_TORCH_DTYPES[name]), by_row | 1 << bit
        if given.is_on_host:
            values = foreign.to_numpy(given.value)
            for extreme in (values.min(), values.max()) if values.size else ():
                launches.check_sampling(**numbers | {name: extreme.item()})
            value = values.astype(wanted)
        elif given.home.is_torch and (wanted.kind == "f" or given.dtype.kind in "iu"):
            value = value.clamp(0, MAX_EXTENT) if name == "top_k" and given.dtype == np.int64 else value
            value = value.to(getattr(sys.modules["torch"], wanted.name))
        elif given.dtype.name.removeprefix("u") != wanted.name:
            raise InputError(f"On the device, {name} must be {wanted}, not {given.dtype}; convert it.")
        arrays[f"{name}s"] = call.home.adopt(call.device, value, shape, np.dtype(wanted.str.replace("i", "u")))
    return launches.check_sampling(**numbers) | arrays | {"by_row": by_row}


def _fake_tokens(logits: Any, **_: Any) -> Any:
    return logits.new_empty(logits.shape[:-1], dtype=sys.modules["torch"].int32)


@torch_op("argmax", _fake_tokens)
def _argmax(logits: Tensor, on: str | None = None) -> Tensor:
    return choose(logits, None, None, None, on)


@torch_op("sample", _fake_tokens)
def _sample(
    logits: Tensor, step: Tensor, seed: int, temperature: float, top_k: int, top_p: float, on: str | None = None
) -> Tensor:
    return choose(logits, step, Sampling(seed, temperature, top_k, top_p), None, on)


@torch_op("sample_rows", _fake_tokens)
def _sample_rows(
    logits: Tensor,
    step: Tensor,
    seed: int,
    temperature: float,
    top_k: int,
    top_p: float,
    by_row: list[Tensor | None],
    on: str | None = None,
) -> Tensor:
    pairs = zip((seed, temperature, top_k, top_p), by_row, strict=True)
    return choose(logits, step, Sampling(*(number if array is None else array for number, array in pairs)), None, on)
