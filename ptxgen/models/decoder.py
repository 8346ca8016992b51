"""A decoder of the Llama or the Qwen3 architecture, for one sequence."""

import math
import numbers
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ptxgen.checkpoints import Checkpoint
from ptxgen.errors import InputError, TargetError, unknown
from ptxgen.kernels.llm.launches import check_sampling
from ptxgen.models.architecture import Architecture
from ptxgen.models.forward import Forward, Sampling, cache_shape
from ptxgen.models.weights import Loader, checked_bytes
from ptxgen.runtime.array import Array
from ptxgen.runtime.device import Device
from ptxgen.runtime.select import get_device
from ptxgen.runtime.streams import Graph

USUAL_CONTEXT = 4096
CHUNK = 2048
"""The most tokens of a prompt that go through the layers together."""


def _whole(name: str, value: object, least: int, most: int) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} is a whole number from {least} to {most}, not {value!r}.")
    return int(value)


def _require_room(device: Device, sizes: Architecture, weights: int, context: int, may_shrink: bool) -> None:
    cache = 2 * 2 * sizes.layers * math.prod(cache_shape(sizes, context))
    widest = max(sizes.intermediate, (sizes.heads + 2 * sizes.kv_heads) * sizes.head)
    # A matrix before it is quantised or after it is widened, and a few rows of results for each token of a chunk.
    scratch = 2 * widest * (2 * sizes.hidden + 4 * min(CHUNK, context))
    if weights + cache + scratch > (free := device.memory()[0]):
        raise InputError(
            f"The model needs {(weights + cache + scratch) / 1e9:.3g} GB, of which {weights / 1e9:.3g} are weights and "
            f"{cache / 1e9:.3g} the cache of {context} tokens; {device} has {free / 1e9:.3g} GB free.\n"
            f"Use {'NVFP4 weights, ' * may_shrink}a shorter context or a smaller model."
        )


class Decoder:
    """From a Hugging Face folder or hub name. Whatever it must refuse, it refuses before it reads a weight.

    `weights` defaults to what is stored, and `context` to 4096 tokens or the model's limit. With `activations="bf16"` a
    prompt's rows are not quantised for block-scaled tensor cores. `progress` takes the layers loaded and their number.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Checkpoint,
        *,
        weights: Literal["bf16", "nvfp4"] | None = None,
        activations: Literal["auto", "bf16"] = "auto",
        context: int | None = None,
        device: Device | str | None = None,
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> None:
        if weights not in (None, "bf16", "nvfp4"):
            raise unknown("choice of weights", weights, ["bf16", "nvfp4"])
        if activations not in ("auto", "bf16"):
            raise unknown("choice of activations", activations, ["auto", "bf16"])
        if not callable(progress):
            raise InputError(f"progress is a function of the layers loaded and their number, not {progress!r}.")
        self.device = device = get_device(device)
        if device.target.sm < 80:
            raise TargetError(f'A model needs sm_80 or later, and this is {device}; device="sim" runs it on the CPU.')
        checkpoint = (model if isinstance(model, Checkpoint) else Checkpoint(model))._on(device)
        self._sizes = sizes = Architecture.of(checkpoint.config)
        self.context = _whole(
            "The context", min(USUAL_CONTEXT, sizes.context) if context is None else context, 1, sizes.context
        )
        _require_room(device, sizes, checked_bytes(checkpoint, sizes, weights), self.context, weights != "nvfp4")
        loaded = Loader(checkpoint, sizes, weights, device).load(progress)
        self._forward = Forward(sizes, loaded, self.context, device, narrow_prefill=activations == "auto")
        self._step: tuple[Sampling, Graph, Array] | None = None
        self._length = 0

    @property
    def length(self) -> int:
        """How many tokens its cache holds."""
        return self._length

    def reset(self) -> None:
        """Forget them."""
        self.device.clear(self._forward.position)
        self._length = 0

    def feed(self, tokens: Sequence[int]) -> NDArray[Any]:
        """Append tokens. Gives the f32 logits of what follows the last."""
        return self._feed(self._checked(tokens), Sampling()).numpy()[0]

    def generate(
        self,
        tokens: Sequence[int],
        max_tokens: int = 256,
        *,
        stop: Collection[int] = (),
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> Iterator[int]:
        """Append tokens, and yield those that follow: to the end of the context, or until one in `stop`, which is too.

        At a temperature of 0 each is the likeliest. The last that it yields is not yet in the cache.
        """
        check_sampling(*(sampling := Sampling(seed, temperature, top_k, top_p)))
        if not isinstance(stop, Collection) or not all(isinstance(token, numbers.Integral) for token in stop):
            raise InputError(f"stop is a list or a set of tokens as numbers, such as a Chat's stop; not {stop!r}.")
        return self._generate(self._checked(tokens), _whole("max_tokens", max_tokens, 0, 2**31), stop, sampling)

    def _generate(self, ids: NDArray[Any], count: int, stop: Collection[int], sampling: Sampling) -> Iterator[int]:
        for number in range(count):
            if number:
                self._decode(sampling)
            else:
                self._feed(self._checked(ids), sampling)
            length = self._length
            yield (token := int(self._forward.token.numpy()[0]))
            if self._length != length:
                raise InputError("The decoder was fed or reset while it generated; finish one before the other.")
            if token in stop or length == self.context:
                return

    def _checked(self, tokens: Any) -> NDArray[Any]:
        ids, vocabulary = np.empty(0), self._sizes.vocabulary
        with suppress(TypeError, ValueError):  # Ragged lists, and tensors that NumPy cannot read.
            ids = np.asarray(tokens)
        if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < vocabulary:
            raise InputError(f"Give a list of one or more tokens, each a whole number from 0 to {vocabulary - 1}.")
        if self._length + len(ids) > self.context:
            raise InputError(
                f"{len(ids)} tokens after {self._length} are past the context length of {self.context}; shorten them, "
                f"reset the decoder, or make it with a longer context, of up to {self._sizes.context}."
            )
        return ids.astype(np.int32)

    def _feed(self, ids: NDArray[Any], sampling: Sampling) -> Array:
        if len(ids) == 1:
            self.device.copy(self._forward.token, ids)
            return self._decode(sampling)
        for start in range(0, len(ids), CHUNK):
            logits = self._forward.run(self.device.array(chunk := ids[start : start + CHUNK]), sampling)
            self._length += len(chunk)
        return logits

    def _decode(self, sampling: Sampling) -> Array:
        """One graph launch, which takes the token that the last one chose."""
        if self._step is None or self._step[0] != sampling:
            with self.device.capture() as graph:
                logits = self._forward.run(self._forward.token, sampling)
            self._step = sampling, graph, logits
        self._step[1].launch()
        self._length += 1
        return self._step[2]
