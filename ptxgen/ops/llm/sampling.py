"""Choosing tokens."""

from __future__ import annotations

import math
import sys
from typing import Any

from ptxgen.formats.schemes import MAX_EXTENT
from ptxgen.kernels.llm import launches
from ptxgen.ops import tracing
from ptxgen.ops.call import U32, Call
from ptxgen.ops.tracing import Tensor, is_traced, torch_op
from ptxgen.runtime.device import Device


def argmax(logits: Any, *, out: Any = None, device: Device | str | None = None) -> Any:
    """The index of the largest along the last axis, as int32: the first of equals, and of NaNs if there is one."""
    if is_traced(logits):
        return tracing.into(out, tracing.trace("argmax", device, logits))
    return choose(logits, None, None, out, device)


def sample(
    logits: Any,
    *,
    seed: int,
    step: Any = 0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """Draw an index along the last axis, as int32. The draw follows from the seed, the row and the row's `step`.

    Of `softmax(logits / temperature)` it keeps the `top_k` likeliest, and of those the fewest that hold `top_p` of
    their weight. A `top_k` of 0 keeps all, and a temperature of 0 gives `argmax`.
    """
    if is_traced(logits):
        step = tracing.counts(logits, step, logits.shape[:-1])
        return tracing.into(out, tracing.trace("sample", device, logits, step, seed, temperature, top_k, top_p))
    return choose(logits, step, (seed, temperature, top_k, top_p), out, device)


def choose(
    logits: Any, step: Any, settings: tuple[Any, ...] | None, out: Any, device: Device | str | None, advance: int = 0
) -> Any:
    """`sample`, or without settings `argmax`. The kernel adds `advance` to each of `step`, in place."""
    logits = (call := Call("logits", logits, device)).first
    *outer, vocabulary = logits.with_axes("...", "vocabulary")
    shape, arguments = tuple(outer), launches.check_sampling(*settings) if settings else {}
    launch = (launches.sample if settings else launches.argmax)(math.prod(outer), vocabulary, logits.floats, advance)
    with call:
        steps = call.counts("step", step, shape, MAX_EXTENT) if settings or advance else None
        tokens = call.output(shape, "s32", out)
        unsigned = tokens.view(sys.modules["torch"].uint32 if hasattr(tokens, "is_cuda") else U32)
        call.run(launch, tokens=unsigned, logits=logits, positions=steps, **arguments)
        return call.give(tokens)


def _fake_tokens(logits: Any, **_: Any) -> Any:
    return logits.new_empty(logits.shape[:-1], dtype=sys.modules["torch"].int32)


@torch_op("argmax", _fake_tokens)
def _argmax(logits: Tensor, on: str | None = None) -> Tensor:
    return choose(logits, None, None, None, on)


@torch_op("sample", _fake_tokens)
def _sample(
    logits: Tensor, step: Tensor, seed: int, temperature: float, top_k: int, top_p: float, on: str | None = None
) -> Tensor:
    return choose(logits, step, (seed, temperature, top_k, top_p), None, on)
