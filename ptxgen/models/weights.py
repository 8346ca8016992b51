"""A model's weights on a device, joined and quantised as its kernels read them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ptxgen import ops
from ptxgen.checkpoints import Checkpoint
from ptxgen.checkpoints.activations import Activations
from ptxgen.checkpoints.stored import StoredWeight
from ptxgen.checkpoints.uploading import Uploader
from ptxgen.errors import InputError
from ptxgen.formats.dtypes import float_name
from ptxgen.formats.schemes import SCHEMES, Scheme
from ptxgen.models.architecture import Architecture
from ptxgen.ops.homes import ON_DEVICE
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.runtime.array import Array
from ptxgen.runtime.device import Device

Matrix = Array | QuantizedTensor

EMBEDDING, FINAL_NORM, OUTPUT = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
_NVFP4 = SCHEMES["nvfp4"]
_NVFP4_BYTES = 1 / 2 + 1 / 16


class Norm(NamedTuple):
    """An RMS norm. `scale` is an NVFP4 tensor scale for its largest possible result: sqrt(width) times its weight."""

    weight: Array
    scale: float


class Inputs(NamedTuple):
    """How the checkpoint quantises the input of each of a layer's products; None where it does not."""

    qkv: Activations | None
    out: Activations | None
    gate: Activations | None
    down: Activations | None


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Matrix
    head_norms: tuple[Array, Array] | None
    out: Matrix
    ffn_norm: Norm
    gate: Matrix
    up: Matrix
    down: Matrix
    qkv_bias: Array | None
    inputs: Inputs


class Weights(NamedTuple):
    embedding: Array
    layers: list[Layer]
    norm: Norm
    output: Matrix


def _tables(checkpoint: Checkpoint, architecture: Architecture) -> list[str]:
    """The names of the embedding and of the output layer, or the one name of both.

    As in `transformers`, a model whose configuration ties them uses whichever its files hold, and both if they do.
    """
    stored = [name for name in (EMBEDDING, OUTPUT) if name in checkpoint]
    return stored if architecture.tied and stored else [EMBEDDING, OUTPUT]


def _shapes(checkpoint: Checkpoint, architecture: Architecture) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield from ((name, (architecture.vocabulary, architecture.hidden)) for name in _tables(checkpoint, architecture))
    yield FINAL_NORM, (architecture.hidden,)
    for number in range(architecture.layers):
        yield from ((f"model.layers.{number}.{name}", shape) for name, shape in architecture.layer_shapes().items())


def checked_bytes(checkpoint: Checkpoint, architecture: Architecture, weights: str | None) -> int:
    """Return the bytes that the weights will take on a device, from the files' headers. Refuse any that do not fit."""
    total, used = 0.0, set()
    for name, shape in _shapes(checkpoint, architecture):
        if name not in checkpoint:
            raise InputError(f"The model's files lack {name}, which its config.json calls for.")
        used.add(name)
        stored, is_linear = checkpoint._described(name), ".layers." in name and len(shape) == 2
        if stored.shape != shape:
            raise InputError(f"{name} is {stored.shape}, and the model's config.json makes it {shape}.")
        if isinstance(stored, StoredWeight):
            if weights == "bf16" or not (is_linear or (name == OUTPUT and EMBEDDING in checkpoint)):
                way_out = "leave out the choice of weights" if is_linear else "start from a model where it is not"
                raise InputError(f"{name} is stored quantised; {way_out}.")
            if weights == "nvfp4" and not stored.scheme.two_level:
                raise InputError(f"{name} is stored in {stored.scheme}, not in NVFP4; leave out the choice of weights.")
            total += sum(part.entry.size for part in stored.parts.values())
        else:
            total += math.prod(shape) * (_NVFP4_BYTES if is_linear and weights == "nvfp4" else 2)
    if unused := checkpoint._left_over(used):
        raise InputError(f"The model has {unused[0]}, which is not implemented: its layers would not use it.")
    return math.ceil(total)


class Loader:
    """Puts weights that `checked_bytes` has accepted on a device."""

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture, weights: str | None, device: Device) -> None:
        self._checkpoint, self._architecture, self._device = checkpoint, architecture, device
        self._quantizes, self._uploader = weights == "nvfp4", Uploader(device)

    def load(self, progress: Callable[[int, int], object]) -> Weights:
        """`progress` is called with the number of layers that are loaded, and the number of all."""
        count, layers, names = self._architecture.layers, [], _tables(self._checkpoint, self._architecture)
        with self._uploader:
            for number in range(count):
                progress(number, count)
                layers.append(self._layer(f"model.layers.{number}."))
            progress(count, count)
            is_shared = len(names) == 1 or (self._architecture.tied and self._are_equal(*names))
            embedding = self._matrix(names[0])
            output = embedding if is_shared else self._placed(self._matrix(names[1]), quantize=False)
        return Weights(embedding, layers, self._norm(FINAL_NORM), output)

    def _are_equal(self, *names: str) -> bool:
        if any(isinstance(self._checkpoint._described(name), StoredWeight) for name in names):
            return False
        first, second = (self._read(name).view(np.uint16) for name in names)
        return np.array_equal(first, second)

    def _matrix(self, name: str) -> Any:
        """Stream a matrix to the device, as it is quantised or else in bf16."""
        return self._checkpoint._read(name, self._uploader)

    def _read(self, name: str) -> NDArray[Any]:
        """Read a tensor that is not quantised into host memory, in bf16."""
        values: NDArray[Any] = self._checkpoint[name]
        float_name(values.dtype, name)
        return values.astype(ml_dtypes.bfloat16, copy=False)

    def _input(self, prefix: str, *names: str) -> Activations | None:
        return Activations.shared([self._checkpoint.activations(f"{prefix}{name}_proj.weight") for name in names])

    def _norm(self, name: str) -> Norm:
        weight = self._read(name)
        bound = math.sqrt(len(weight)) * float(np.abs(weight.astype(np.float32)).max())
        return Norm(self._device.array(weight), float(np.float32(max(bound, 2**-20) / (448 * 6))))

    def _placed(self, matrix: Matrix, *, quantize: bool = True) -> Matrix:
        if isinstance(matrix, QuantizedTensor):
            return QuantizedTensor(matrix._scheme, matrix.shape, "bf16", matrix._buffers, ON_DEVICE, self._device)
        return ops.quantize(matrix, _NVFP4) if quantize and self._quantizes else matrix

    def _alike(self, prefix: str, *names: str) -> list[Matrix]:
        """Read matrices that one kernel takes together. If their schemes differ, they are restored to bf16."""
        found = [self._placed(self._matrix(f"{prefix}{name}_proj.weight"), quantize=False) for name in names]
        if len({getattr(each, "scheme", None) for each in found}) == 1:
            return found
        return [ops.dequantize(x, out_dtype="bf16") if isinstance(x, QuantizedTensor) else x for x in found]

    def _layer(self, prefix: str) -> Layer:
        attention, ffn = f"{prefix}self_attn.", f"{prefix}mlp."
        norms = (self._device.array(self._read(f"{attention}{name}_norm.weight")) for name in "qk")
        gate, up = map(self._placed, self._alike(ffn, "gate", "up"))
        biases = [self._read(f"{attention}{name}_proj.bias") for name in "qkv" * self._architecture.biases_qkv]
        return Layer(
            attention_norm=self._norm(f"{prefix}input_layernorm.weight"),
            qkv=self._placed(_stacked(self._alike(attention, "q", "k", "v"))),
            head_norms=(next(norms), next(norms)) if self._architecture.norms_heads else None,
            out=self._placed(self._matrix(f"{attention}o_proj.weight")),
            ffn_norm=self._norm(f"{prefix}post_attention_layernorm.weight"),
            gate=gate,
            up=up,
            down=self._placed(self._matrix(f"{ffn}down_proj.weight")),
            qkv_bias=self._device.array(np.concatenate(biases)) if biases else None,
            inputs=Inputs(
                self._input(attention, *"qkv"),
                self._input(attention, "o"),
                self._input(ffn, "gate", "up"),
                self._input(ffn, "down"),
            ),
        )


def _joined(parts: Sequence[Array]) -> Array:
    """Concatenate matrices by rows, on their device."""
    first, start = parts[0], 0
    whole: Array = ON_DEVICE.empty(first.device, (sum(part.shape[0] for part in parts), first.shape[1]), first.dtype)
    for part in parts:
        first.device.copy(whole.view(part.dtype, part.shape, start), part)
        start += part.nbytes
    return whole


def _stacked(parts: Sequence[Any]) -> Matrix:
    """Join matrices by rows. Scales that span rows, or tensor scales that differ, become f32 scales per row."""
    if not isinstance(first := parts[0], QuantizedTensor):
        return _joined(parts)
    scheme, data, scales = (
        first.scheme,
        _joined([q.data for q in parts]),
        [q.with_layout("plain").stored_scales for q in parts],
    )
    outer = [q.global_scale.numpy()[()] if scheme.two_level else None for q in parts]
    if scheme.granularity[0] == 1 and len(set(outer)) == 1:
        plain = QuantizedTensor.from_parts(scheme.but(layout="plain"), data, _joined(scales), outer[0])
        return plain.with_layout(scheme.layout)
    by_row = [
        own.numpy()[np.arange(q.shape[0]) // (scheme.granularity[0] or q.shape[0])].astype(np.float32) * (factor or 1)
        for q, own, factor in zip(parts, scales, outer, strict=True)
    ]
    by_rows = Scheme(scheme.value, (1, scheme.granularity[1]), zero_point=scheme.zero_point)
    return QuantizedTensor.from_parts(by_rows, data, np.concatenate(by_row))
