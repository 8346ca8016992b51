"""The scoreboard's casts, row kernels and sampling, and the host's own time for a call."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ptxgen import ops
from ptxgen.diagnostics.scoreboard.cases import ROUNDING, Case, Contest, Maker, Side, restored, size_text

_FP8, _FP4 = 0.035, 0.13
"""A little over the relative error that rounding normally distributed values to e4m3, and to e2m1, leaves."""
_TOP_K, _TOP_P, _TEMPERATURE = 20, 0.9, 0.7


class _Cast(NamedTuple):
    """`source` makes the cast's input from bf16. `block` is what shares a scale in the peer, if torch can do it."""

    cast: Callable[[Any], Any]
    bytes_per_value: float
    tolerance: float
    block: tuple[int, int | None] | None = None
    source: Callable[[Any], Any] = lambda x: x


_to_e2m1 = partial(ops.per_token_cast, to="e2m1", group=32)
_CASTS = {
    "per token, bf16 to e4m3": _Cast(ops.per_token_cast, 3 + 1 / 32, _FP8, (1, 128)),
    "per token, bf16 to e2m1": _Cast(_to_e2m1, 2.5 + 1 / 8, _FP4),
    "per token, e4m3 to e2m1": _Cast(_to_e2m1, 1.5 + 5 / 32, _FP4, source=ops.per_token_cast),
    "per token, e2m1 to e4m3": _Cast(ops.per_token_cast, 1.5 + 5 / 32, _FP8, source=_to_e2m1),
    "per block, bf16 to e4m3": _Cast(ops.per_block_cast, 3, _FP8, (128, 128)),
    "per channel, bf16 to e4m3": _Cast(ops.per_channel_cast, 3 + 1 / 32, _FP8, (128, 1)),
    "bf16 to nvfp4, scale given": _Cast(partial(ops.quantize, scheme="nvfp4", global_scale=0.003), 2.5 + 1 / 16, _FP4),
    "bf16 to mxfp8": _Cast(partial(ops.quantize, scheme="mxfp8"), 3 + 1 / 32, _FP8),
    "bf16 to fp8_token": _Cast(partial(ops.quantize, scheme="fp8_token"), 3, _FP8, (1, None)),
    "nvfp4 to bf16": _Cast(
        partial(ops.dequantize, out_dtype="bf16"), 2.5 + 1 / 16, ROUNDING, source=partial(ops.quantize, scheme="nvfp4")
    ),
}


def cases(small: bool) -> Iterator[Case]:
    shape = (128, 256) if small else (16384, 7168)
    for name, cast in _CASTS.items():
        yield Case(f"cast {name} {size_text(*shape)}", _cast, (cast, *shape))
    tiny, vocabulary = [(3, 256)], 1000 if small else 151936
    for name, contest, shapes in [
        ("rmsnorm", _rmsnorm, tiny if small else [(16384, 4096), (1, 4096)]),
        ("swiglu", _swiglu, tiny if small else [(8192, 12288)]),
        ("elementwise add", _add, tiny if small else [(8192, 12288)]),
        ("embedding", _embedding, tiny if small else [(16384, 4096)]),
        ("argmax", _argmax, [(1, vocabulary)]),
        (f"sample top_k={_TOP_K} top_p={_TOP_P}", _sample, [(1, vocabulary)]),
    ]:
        yield from (Case(f"{name} {size_text(*each)}", contest, each) for each in shapes)
    for name in ("matmul bf16", "matmul nvfp4", "rmsnorm", "per_token_cast"):
        yield Case(f"host time of {name}", _host, (name,))


def _compiled(make: Maker, function: Callable[..., Any]) -> Side:
    """Inductor's code for a function of an input's tensors. It is compiled once for all the inputs."""
    once = cache(lambda: make.compiled(function))
    return lambda tensors: partial(once(), *tensors)


def _cast(make: Maker, cast: _Cast, rows: int, columns: int) -> Contest:
    height, width = cast.block or (1, None)
    blocks = rows // height, height, -1, width or columns

    def by_torch(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values = x.view(blocks).float()
        scales = values.abs().amax((1, 3), keepdim=True).clamp(min=1e-4) / 448
        return (values / scales).to(torch.float8_e4m3fn), scales

    return Contest(
        inputs=[(make.normal(rows, columns),)],
        ours=lambda given: partial(cast.cast, cast.source(*given)),
        peers={"Inductor": _compiled(make, by_torch)} if cast.block else {},
        reference=lambda given: restored(cast.source(*given)),
        nbytes=rows * columns * cast.bytes_per_value,
        tolerance=cast.tolerance,
    )


def _normed(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def _same_function(
    make: Maker, inputs: list[Any], ours: Callable[..., Any], theirs: Callable[..., Any], nbytes: int
) -> Contest:
    """A contest of two functions of the same float tensors, with torch's both eager and compiled."""
    return Contest(
        inputs=inputs,
        ours=lambda tensors: partial(ours, *tensors),
        peers={"torch": lambda tensors: partial(theirs, *tensors), "Inductor": _compiled(make, theirs)},
        reference=lambda tensors: theirs(*map(restored, tensors)),
        nbytes=nbytes,
    )


def _rmsnorm(make: Maker, rows: int, width: int) -> Contest:
    weight = make.normal(width)
    inputs = make.copies(2 * rows * width, lambda: (make.normal(rows, width), weight))
    return _same_function(make, inputs, ops.rmsnorm, _normed, (4 * rows + 2) * width)


def _swiglu(make: Maker, rows: int, width: int) -> Contest:
    inputs = [(make.normal(rows, width), make.normal(rows, width))]
    return _same_function(make, inputs, ops.swiglu, lambda gate, up: functional.silu(gate) * up, 6 * rows * width)


def _add(make: Maker, rows: int, width: int) -> Contest:
    inputs = [(make.normal(rows, width), make.normal(rows, width))]
    add = partial(ops.elementwise, lambda k, a, b: a + b)
    return _same_function(make, inputs, add, lambda a, b: a + b, 6 * rows * width)


def _embedding(make: Maker, tokens: int, width: int) -> Contest:
    ids = make.integers(torch.randperm(4 * tokens)[:tokens])
    return Contest(
        inputs=[make.normal(4 * tokens, width)],
        ours=lambda table: partial(ops.embedding, ids, table),
        peers={"torch": lambda table: partial(functional.embedding, ids, table)},
        reference=lambda table: table[ids],
        nbytes=4 * tokens * width,
        tolerance=0,
    )


def _logits(make: Maker, rows: int, vocabulary: int) -> torch.Tensor:
    return torch.randn(rows, vocabulary, device=make.device) * 3


def _argmax(make: Maker, rows: int, vocabulary: int) -> Contest:
    return Contest(
        inputs=[_logits(make, rows, vocabulary)],
        ours=lambda logits: partial(ops.argmax, logits),
        peers={"torch": lambda logits: partial(logits.argmax, -1)},
        reference=lambda logits: logits.argmax(-1),
        nbytes=4 * rows * vocabulary,
        tolerance=0,
    )


def _sample(make: Maker, rows: int, vocabulary: int) -> Contest:
    """A draw is right if its token is one of those that the settings keep."""
    logits, step = _logits(make, rows, vocabulary), make.integers([0] * rows)

    def kept() -> tuple[torch.Tensor, torch.Tensor]:
        best, tokens = logits.topk(_TOP_K)
        odds = (best / _TEMPERATURE).softmax(-1)
        return tokens, odds * (odds.cumsum(-1) - odds < _TOP_P)

    def draw() -> torch.Tensor:
        tokens, odds = kept()
        return tokens.gather(1, (odds / torch.empty_like(odds).exponential_()).argmax(-1, keepdim=True))

    def is_kept(drawn: torch.Tensor) -> torch.Tensor:
        tokens, odds = kept()
        return ((tokens == drawn[:, None]) & (odds > 0)).any(-1)

    ours = partial(ops.sample, logits, seed=1, step=step, temperature=_TEMPERATURE, top_k=_TOP_K, top_p=_TOP_P)
    return Contest(
        inputs=[logits],
        ours=lambda _: ours,
        peers={"torch": lambda _: draw},
        reference=lambda _: torch.ones(rows, device=make.device),
        nbytes=4 * rows * vocabulary,
        checked=is_kept,
        tolerance=0,
    )


def _host(make: Maker, name: str) -> Contest:
    """The work is too small to keep a GPU busy."""
    x, w, weight = make.normal(16, 256), make.normal(256, 256), make.normal(256)
    theirs, exact = partial(functional.linear, x, w), partial(_normed, x.float(), weight.float())
    if name == "rmsnorm":
        ours, theirs = partial(ops.rmsnorm, x, weight), partial(_normed, x, weight)
    elif name == "per_token_cast":
        ours, theirs, exact = partial(ops.per_token_cast, x), partial(x.to, torch.float8_e4m3fn), partial(x.float)
    else:
        operand = ops.quantize(w, "nvfp4") if name == "matmul nvfp4" else w
        ours, exact = partial(ops.matmul, x, operand), partial(functional.linear, x.float(), restored(operand))
    return Contest(
        inputs=[x],
        ours=lambda _: ours,
        peers={"torch": lambda _: theirs},
        reference=lambda _: exact(),
        tolerance=_FP8 if name == "per_token_cast" else ROUNDING,
        eager=True,
    )
