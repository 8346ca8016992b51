"""Keeping quantised tensors in a torch module."""

import json
import math
from typing import Any, NamedTuple

import torch

from ptxgen.checkpoints.activations import Activations
from ptxgen.errors import InputError
from ptxgen.formats.schemes import Scheme, get_scheme
from ptxgen.ops import tracing
from ptxgen.ops.buffers import buffers_of
from ptxgen.ops.homes import IN_TORCH, to_torch
from ptxgen.ops.tensor import QuantizedTensor, require_quantized

PARTS = "", "_scales", "_tensor_scale"
"""The endings of the names of a weight's codes, scales and tensor scale."""
DESCRIPTION = "_extra_state"


class Held(NamedTuple):
    """What a module knows of a weight beside its tensors."""

    scheme: str
    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's bits as int32 where its rows are whole words, and otherwise as bytes."""
    in_words = math.prod(tensor.shape[-1:]) * tensor.element_size() % 4 == 0
    return tensor.detach().contiguous().view(torch.int32 if in_words else torch.uint8)


def local(tensor: Any) -> Any:
    """Return this process's part of a distributed tensor, and any other tensor as it is."""
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def zeros(scheme: Scheme, shape: tuple[int, ...], device: Any) -> QuantizedTensor:
    """Return a quantised tensor of zeros, without running a kernel."""
    parts = [torch.zeros(sizes, dtype=getattr(torch, name), device=device) for sizes, name in buffers_of(scheme, shape)]
    return QuantizedTensor(scheme.text, shape, "bf16", tuple(parts), IN_TORCH, None)


def read_description(state: torch.Tensor) -> tuple[dict[str, Scheme], Activations | None]:
    """Return the weights' schemes and the input's quantisation, from what `get_extra_state` gave."""
    try:
        found = json.loads(bytes(state.tolist()))
        schemes = {name: get_scheme(text) for name, text in found["weights"].items()}
        return schemes, Activations(*found["activations"]) if found["activations"] else None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(f"A quantised layer's {DESCRIPTION} is damaged; save the model again.") from None


class QuantizedModule(torch.nn.Module):  # type: ignore[misc]
    """A module whose weights are quantised tensors.

    A weight's codes are a parameter, and its scales are buffers. All are stored as integers, so that `.half()` and
    `.to(dtype)` leave them as they are, and so that every format and collective can carry them.
    """

    _activations: Activations | None = None

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)  # Not that of `torch.nn.Linear`, which would allocate a weight.
        self._held: dict[str, Held] = {}
        self._views: dict[str, tuple[list[int], QuantizedTensor]] = {}

    def _hold(self, name: str, q: QuantizedTensor) -> None:
        require_quantized(q, name)
        parts = [
            q._home.give(each) if q._home.is_torch else to_torch(q.device.array(each).numpy()) for each in q._buffers
        ]
        self._held[name] = Held(q.scheme.text, tuple(q.shape), tuple(part.dtype for part in parts))
        self.register_parameter(name, torch.nn.Parameter(as_integers(parts[0]), requires_grad=False))
        for ending, part in zip(PARTS[1:], parts[1:], strict=False):
            self.register_buffer(name + ending, as_integers(part))

    def _hold_bias(self, name: str, bias: torch.Tensor | None, shape: tuple[int, ...]) -> None:
        if bias is not None and not (isinstance(bias, torch.Tensor) and bias.shape == shape):
            raise InputError(f"{name} must be a tensor of {shape}, not {getattr(bias, 'shape', type(bias).__name__)}.")
        self.register_parameter(name, None if bias is None else torch.nn.Parameter(bias.detach().contiguous(), False))

    def _quantized(self, name: str) -> QuantizedTensor:
        """Return a weight, over the memory of its parameter and buffers."""
        scheme, shape, dtypes = self._held[name]
        stored = [local(getattr(self, name + ending)) for ending in PARTS[: len(dtypes)]]
        if tracing.is_traced(stored[0].detach()):
            return tracing.result_of(
                [x.view(dtype) for x, dtype in zip(stored, dtypes, strict=True)], shape, "bf16", scheme, None
            )
        addresses = [x.data_ptr() for x in stored]
        if name in self._views and self._views[name][0] == addresses:
            return self._views[name][1]
        q: QuantizedTensor = tracing.from_parts(
            [x.detach().view(dtype) for x, dtype in zip(stored, dtypes, strict=True)], scheme, None
        )
        if q._home is IN_TORCH and [x.data_ptr() for x in q._buffers] == addresses:  # A copy would go stale.
            self._views[name] = addresses, q
        return q

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        self._views.clear()  # They would keep the memory that `.to()` leaves.
        return super()._apply(*arguments, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_views": {}}

    def get_extra_state(self) -> torch.Tensor:
        """Return the schemes and any calibrated scale as the bytes of JSON, since safetensors holds tensors alone."""
        described = {
            "weights": {name: held.scheme for name, held in self._held.items()},
            "activations": self._activations,
        }
        return torch.tensor(list(json.dumps(described).encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        self._activations = read_description(state)[1]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Refuse codes of another scheme, and floats, which torch would copy in without a word."""
        schemes = read_description(state[prefix + DESCRIPTION])[0] if prefix + DESCRIPTION in state else {}
        for name, held in self._held.items():
            if prefix + name not in state:
                continue
            if state[prefix + name].is_floating_point():
                rest[-1].append(f"{prefix}{name} is not quantised; load it before quantize_, not after.")
                return
            if name in schemes and schemes[name].but(recipe="") != get_scheme(held.scheme).but(recipe=""):
                rest[-1].append(f"{prefix}{name} is in {schemes[name]}, and this layer in {get_scheme(held.scheme)}.")
                return
        self._views.clear()
        super()._load_from_state_dict(state, prefix, *rest)


def operand_of(x: torch.Tensor) -> tuple[torch.Tensor, torch.dtype]:
    """Return a layer's input in 16 bits, and the dtype of its result. Both follow autocast."""
    if not isinstance(x, torch.Tensor) or x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise InputError(f"A layer takes a tensor of bfloat16, float16 or float32, not {getattr(x, 'dtype', type(x))}.")
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return x.bfloat16() if x.dtype == torch.float32 else x, x.dtype
