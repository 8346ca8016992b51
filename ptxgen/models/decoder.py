"""A language model of the Llama family, for one sequence."""

import itertools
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
from ptxgen.models.forward import SHORT, Forward, cache_shape
from ptxgen.models.weights import Loader, checked_bytes
from ptxgen.ops.llm.sampling import Sampling
from ptxgen.runtime.cuda import Gpu
from ptxgen.runtime.device import Device
from ptxgen.runtime.select import get_device
from ptxgen.runtime.streams import Event, Graph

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
    """A language model on a device, with the cache of one sequence. `model` is a Hugging Face folder or hub name.

    `weights` defaults to what is stored, and `context` to 4096 tokens or the model's limit. With `activations="bf16"` a
    prompt's rows are not quantised for the tensor cores. `progress` is called with the number of layers loaded and the
    number of all. A model that is not supported or does not fit is refused before any weight is read.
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
        self._graphs: dict[tuple[int, bool], Graph] = {}
        """By the number of tokens, and whether the next is sampled."""
        self._mailboxes = itertools.cycle([(device.pinned(1, "s32"), device.event()) for _ in range(2)])
        self._sampling: Sampling | None = None
        self._stream = device._stream_number(None)
        self._length = self._changes = 0

    @property
    def length(self) -> int:
        """The number of tokens in the cache."""
        return self._length

    def reset(self) -> None:
        """Empty the cache, to start a new sequence."""
        self._length = 0
        self._changes += 1

    def feed(self, tokens: Sequence[int]) -> NDArray[Any]:
        """Append tokens to the sequence, and return the float32 logits of the token that follows them."""
        self._feed(self._checked(tokens), Sampling())
        return self._forward.logits.numpy()[0]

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
        """Append tokens to the sequence, and yield up to `max_tokens` that follow them.

        It ends early when the context is full, or after it has yielded a token in `stop`. At a temperature of 0 each
        token is the likeliest. The last token that it yields is not yet in the cache.
        """
        check_sampling(*(sampling := Sampling(seed, temperature, top_k, top_p)))
        if not isinstance(stop, Collection) or not all(isinstance(token, numbers.Integral) for token in stop):
            raise InputError(f"stop is a list or a set of tokens as numbers, such as a Chat's stop; not {stop!r}.")
        return self._generate(self._checked(tokens), _whole("max_tokens", max_tokens, 0, 2**31), stop, sampling)

    def _generate(self, ids: NDArray[Any], count: int, stop: Collection[int], sampling: Sampling) -> Iterator[int]:
        """A GPU is given each step before the token of the one ahead is read, so it never waits for the host.

        A step whose token is not wanted after all is forgotten: the next `_feed` sets the position back.
        """
        if not count:
            return
        self._feed(self._checked(ids), sampling)
        changes, coming = self._changes, self._fetch()
        for left in reversed(range(count)):
            (mailbox, arrived), is_last = coming, not left or self._length == self.context
            ahead = self._step(sampling) if not is_last and isinstance(self.device, Gpu) else None
            arrived.synchronize()
            yield (token := int(mailbox[0]))
            if self._changes != changes:
                raise InputError("The decoder was fed or reset while it generated; finish one before the other.")
            if is_last or token in stop:
                return
            coming = ahead or self._step(sampling)
            self._length += 1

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

    def _feed(self, ids: NDArray[Any], sampling: Sampling) -> None:
        device, forward, samples = self.device, self._forward, bool(sampling.temperature)
        self._follow()
        self._changes += 1
        device._fill(forward.position, self._length, 4)
        if samples and sampling != self._sampling:
            self._sampling = None
            for array, value in zip(forward.sampling, sampling, strict=True):
                device.copy(array, np.array([value], array.dtype))
            self._sampling = sampling
        for start in range(0, len(ids), CHUNK):
            if len(chunk := ids[start : start + CHUNK]) <= SHORT:
                device.copy(forward.ids.view("s32", len(chunk)), chunk)
                self._replay(len(chunk), samples)
            else:
                forward.run(device.array(chunk), samples=samples)
            self._length += len(chunk)

    def _follow(self) -> None:
        """Order the current stream after a step that may still be running on another."""
        if (stream := self.device._stream_number(None)) != self._stream:
            self.device._catch_up(stream)
            self._stream = stream

    def _replay(self, tokens: int, samples: bool) -> None:
        """Launch the graph that takes the first `tokens` of the model's `ids`, capturing it the first time."""
        if (tokens, samples) not in self._graphs:
            with self.device.capture() as graph:
                self._forward.run(self._forward.ids.view("s32", tokens), samples=samples)
            self._graphs[tokens, samples] = graph
            if not self.device._backend.any_capture():
                self.device.synchronize()  # After a capture, the pool reuses no memory until the device is idle.
        self._graphs[tokens, samples].launch()

    def _step(self, sampling: Sampling) -> tuple[NDArray[Any], Event]:
        """Take the token that was chosen last through the model, and fetch the next."""
        self._follow()
        self._replay(1, bool(sampling.temperature))
        return self._fetch()

    def _fetch(self) -> tuple[NDArray[Any], Event]:
        """Start to copy the chosen token to the host. Return where it will be, and the event after which it is."""
        mailbox, arrived = next(self._mailboxes)
        self.device.copy(mailbox, self._forward.ids.view("s32", 1))
        return mailbox, arrived.record()
