"""A model's weights by name, whether they are plain or quantised."""

import copy
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ptxgen.checkpoints.activations import Activations
from ptxgen.checkpoints.container import Entry
from ptxgen.checkpoints.conventions import CONVENTIONS, FLOATS, Convention
from ptxgen.checkpoints.settings import Settings
from ptxgen.checkpoints.source import Model
from ptxgen.checkpoints.stored import StoredWeight
from ptxgen.checkpoints.uploading import Uploader
from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype, float_name
from ptxgen.formats.names import FloatName
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.runtime.device import Device

_DTYPES: dict[object, FloatName] = {"float32": "f32", "float16": "f16"}
_NO_PARAMETER = re.compile(
    r"\.((input|input_global|[qkv]|kv|prob)_scale|(input|[qkv])_zero_point|rotary_emb\.inv_freq)$"
)
"""The scales of layers' inputs and of a quantised cache, and the rotary frequencies that older models stored."""


class Checkpoint(Mapping[str, Any]):
    """A model's tensors by name, from a safetensors file, a folder or a hub name. Each is read when it is asked for.

    A quantised weight is one `QuantizedTensor` on `device`, under the name that it has in the original model, and every
    other tensor is a NumPy array. `config` holds the model's `config.json`. A model that is quantised in a way that is
    not implemented is refused here, before any tensor is read.
    """

    def __init__(self, model: str | os.PathLike[str], *, device: Device | str | None = None) -> None:
        self._source = source = Model.find(model)
        self.config, self._tensors, self._device = source.config, source.tensors, device
        self._settings = Settings.of(source)
        self._candidates = self._quantized_weights()
        parts = {
            part: name
            for name, conventions in self._candidates.items()
            for convention in conventions
            for role, part in convention.names(name).items()
            if role != "input_scale"
        }
        self._names = dict.fromkeys(parts.get(name, name) for name in self._tensors)

    def _quantized_weights(self) -> dict[str, list[Convention]]:
        """Find each weight that has scales, and the conventions that would name them so."""
        found: dict[str, list[Convention]] = {}
        for convention in CONVENTIONS:
            for name in filter(None, map(convention.weight_of, self._tensors)):
                if convention.names(name)["codes"] in self._tensors or convention.scales == "{weight}_scale":
                    found.setdefault(name, []).append(convention)
        return found

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Any:
        return self._read(name, None)

    def _read(self, name: str, uploader: Uploader | None) -> Any:
        """With an uploader, a tensor that is not quantised is rounded to bf16, and is an `Array` on its device."""
        with self._weight(name) as weight:
            if weight:
                dtype = _DTYPES.get(str(self.config.get("dtype") or self.config.get("torch_dtype")), "bf16")
                q = QuantizedTensor.from_parts(*weight.read(uploader), dtype=dtype, device=self._device)
                return q.with_layout(weight.scheme.layout)
        stored = self._tensors[name]
        if uploader is None:
            return stored.read()
        float_name(stored.described()[1], name)
        return uploader.array(stored, as_dtype("bf16"))

    def activations(self, name: str) -> Activations | None:
        """Return how the checkpoint quantises the input of the weight `name`, or None if it leaves it in 16 bits.

        The result has the `scheme`, and any calibrated `global_scale` or `absmax`; its `quantize(x)` applies them.
        """
        with self._weight(name) as weight:
            return weight.activations() if weight else None

    @contextmanager
    def _weight(self, name: str) -> Iterator[StoredWeight | None]:
        """Give a quantised weight as the headers describe it, or None for a plain tensor. Errors get its name."""
        if name not in self._names:
            raise KeyError(name)
        settings = self._settings
        try:
            if name in self._candidates:
                allowed = [each for each in self._candidates[name] if each in settings.conventions]
                if not allowed:
                    method = self._candidates[name][0].method
                    raise InputError(f"Its tensors are named as {method} names them, and no config.json says so.")
                yield StoredWeight(name, self._tensors, allowed, settings.rule_for(name.removesuffix(".weight")))
            elif settings.method and name.endswith(".weight") and self._tensors[name].entry.dtype not in FLOATS:
                raise InputError(f"It is {self._tensors[name].entry.dtype}, and the model's files lack its scales.")
            else:
                yield None
        except InputError as error:
            raise InputError(f"Cannot load {name}: {error}") from None

    def _on(self, device: Device) -> "Checkpoint":
        """Return the same files for another device."""
        other = copy.copy(self)
        other._device = device
        return other

    def _described(self, name: str) -> StoredWeight | Entry:
        """Return what the headers say of a tensor. Either kind has the `shape` of its values."""
        with self._weight(name) as weight:
            return weight or self._tensors[name].entry

    def _left_over(self, used: Collection[str]) -> list[str]:
        """Return the names of the tensors that are not `used`, and without which the model would be another one."""

        def is_filler(name: str) -> bool:  # AutoGPTQ gives each layer a bias, if only of zeros.
            return self._settings.method == "gptq" and name.endswith(".bias") and not self[name].any()

        return sorted(x for x in self._names if x not in used and not _NO_PARAMETER.search(x) and not is_filler(x))
