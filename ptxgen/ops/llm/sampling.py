"""Choosing tokens."""

import math
from typing import Any

import numpy as np

from ptxgen.formats.schemes import MAX_EXTENT
from ptxgen.kernels.llm import setups
from ptxgen.ops.homes import is_traced
from ptxgen.ops.llm.call import U32, Call
from ptxgen.runtime.device import Device


def argmax(logits: Any, *, device: Device | str | None = None) -> Any:
    """The index of the largest along the last axis, as int32: the first of equals, and of NaNs if there is one."""
    if is_traced(logits):
        from ptxgen.ops import torch_llm

        return torch_llm.trace("argmax", device, logits)
    return run_argmax(logits, device)


def sample(
    logits: Any,
    *,
    seed: int,
    step: Any = 0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    device: Device | str | None = None,
) -> Any:
    """Draw an index along the last axis, as int32. The draw follows from the seed, the row and the row's `step`.

    Of `softmax(logits / temperature)` it keeps the `top_k` likeliest, and of those the fewest that hold `top_p` of
    their weight. A `top_k` of 0 keeps all, and a temperature of 0 gives `argmax`.
    """
    if is_traced(logits):
        from ptxgen.ops import torch_llm

        step = torch_llm.counts(logits, step, logits.shape[:-1])
        return torch_llm.trace("sample", device, logits, step, seed, temperature, top_k, top_p)
    return run_sample(logits, step, seed, temperature, top_k, top_p, device)


def run_argmax(logits: Any, device: Device | str | None = None) -> Any:
    return _choose(Call("logits", logits, device), None, ())


def run_sample(
    logits: Any, step: Any, seed: int, temperature: float, top_k: int, top_p: float, device: Device | str | None = None
) -> Any:
    return _choose(Call("logits", logits, device), step, setups.check_sampling(seed, temperature, top_k, top_p))


def _choose(call: Call, step: Any, settings: tuple[Any, ...]) -> Any:
    *outer, vocabulary = call.first.with_axes("...", "vocabulary")
    shape, setup = (
        tuple(outer),
        (setups.sample if settings else setups.argmax)(math.prod(outer), vocabulary, call.first.kind),
    )
    with call.on_stream():
        steps = call.counts("step", step, shape, MAX_EXTENT) if settings else 0
        call.launch(setup, tokens := call.empty(shape, U32), call.take(call.first), steps, vocabulary, 0, *settings)
        return call.home.give(call.home.adopt(call.device, tokens, shape, np.dtype(np.int32)))
