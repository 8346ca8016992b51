"""A model's weights by name, whether they are plain or quantised."""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxgen.checkpoints.container import Entry
from ptxgen.checkpoints.conventions import CONVENTIONS
from ptxgen.checkpoints.source import Model
from ptxgen.errors import InputError
from ptxgen.formats.names import FloatName
from ptxgen.formats.schemes import SCHEMES, Scheme
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.runtime.device import Device

_PARTS = "weight_packed", "weight_scale", "weight_global_scale", "weight_scale_2"
_DTYPES: dict[object, FloatName] = {"float32": "f32", "float16": "f16"}


class Checkpoint(Mapping[str, Any]):
    """From a safetensors file, a folder or a hub name. Each tensor is read when it is asked for.

    `LAYER.weight` is a `QuantizedTensor` on `device` where it is stored quantised, and all else a NumPy array.
    """

    def __init__(self, model: str | os.PathLike[str], *, device: Device | str | None = None) -> None:
        self._source = source = Model.find(model)
        self.config, self._tensors, self._device = source.config, source.tensors, device
        self._layers = {name.removesuffix(".weight_scale") for name in self._tensors if name.endswith(".weight_scale")}
        parts = {f"{layer}.{part}": f"{layer}.weight" for layer in self._layers for part in _PARTS}
        self._names = dict.fromkeys(parts.get(name, name) for name in self._tensors)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        if not name.endswith(".weight") or (layer := name.removesuffix(".weight")) not in self._layers:
            return self._tensors[name].read()
        try:
            return self._quantized(layer)
        except InputError as error:
            raise InputError(f"Cannot load {name}: {error}") from None

    def _on(self, device: Device) -> "Checkpoint":
        """The same files, for another device."""
        other = copy.copy(self)
        other._device = device
        return other

    def _stored(self, name: str) -> list[Entry]:
        """What the headers say of a tensor, or of each part of a quantised one."""
        layer = name.removesuffix(".weight")
        names = [name, *(f"{layer}.{part}" for part in _PARTS if layer in self._layers)]
        return [self._tensors[each].entry for each in names if each in self._tensors]

    def _part(self, layer: str, *names: str) -> NDArray[Any] | None:
        return next((self._tensors[key].read() for name in names if (key := f"{layer}.{name}") in self._tensors), None)

    def _quantized(self, layer: str) -> QuantizedTensor:
        data, scales = self._part(layer, "weight_packed", "weight"), self._part(layer, "weight_scale")
        if data is None or scales is None or data.ndim != 2 or f"{layer}.pre_quant_scale" in self._tensors:
            raise InputError("Its data is missing or is no matrix, or its input is rescaled, which is not supported.")
        scheme = _scheme(data, scales)
        if scheme.scale == "f32":
            scales = scales.astype(np.float32).reshape(scheme.scale_shape(data.shape))
        outer = self._tensor_scale(layer) if scheme.two_level else None
        dtype = _DTYPES.get(self.config.get("dtype") or self.config.get("torch_dtype"), "bf16")
        plain = scheme.but(layout="plain")
        q = QuantizedTensor.from_parts(plain, data, scales, outer, dtype=dtype, device=self._device)
        return q.with_layout(scheme.layout)

    def _tensor_scale(self, layer: str) -> np.float32:
        """ModelOpt stores it, and compressed-tensors its inverse."""
        scale, inverse = self._part(layer, "weight_scale_2"), self._part(layer, "weight_global_scale")
        given = inverse if scale is None else scale
        if given is None or given.size != 1 or not 0 < (number := np.float32(given.item())) < np.inf:
            raise InputError("NVFP4 needs one positive weight_global_scale or weight_scale_2.")
        return 1 / number if scale is None else number


def _scheme(data: NDArray[Any], scales: NDArray[Any]) -> Scheme:
    """Told by the dtypes and shapes, which a bare file has too."""
    is_fp4 = data.dtype.name == "uint8" or bool(data.dtype.names)
    shape = (len(data), data.shape[1] * (1 + is_fp4))
    kind = {"float8_e4m3fn": "ue4m3", "uint8": "ue8m0", "float8_e8m0fnu": "ue8m0"}.get(scales.dtype.name, "f32")
    value = "e2m1" if is_fp4 else "e4m3" if data.dtype.name == "float8_e4m3fn" else None
    for scheme in (SCHEMES[name] for name in CONVENTIONS):
        wanted = scheme.scale_shape(shape)
        if (scheme.value, scheme.scale) == (value, kind) and wanted == (*scales.shape, 1, 1)[: max(2, scales.ndim)]:
            return scheme
    found = f"{data.shape} of {data.dtype} with scales {scales.shape} of {scales.dtype}"
    raise InputError(f"It is {found}, which is none of {', '.join(CONVENTIONS)}.")
