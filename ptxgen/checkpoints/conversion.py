"""Writing a model as a compressed-tensors checkpoint, a tensor at a time."""

import json
import math
import os
import shutil
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxgen import formats, ops
from ptxgen.checkpoints.container import Entry, Stored, Writer
from ptxgen.checkpoints.conventions import CONVENTIONS, Convention
from ptxgen.checkpoints.drafts import drafted, free_folder
from ptxgen.checkpoints.selection import fused_with, layer_of, reason_to_skip
from ptxgen.checkpoints.source import CONFIG, INDEX, Model, require_all_shards
from ptxgen.errors import InputError, unknown
from ptxgen.ops.cast import largest_magnitude
from ptxgen.runtime.device import Device
from ptxgen.runtime.select import get_device

_ROWS_AT_ONCE = 1024


class Layer(NamedTuple):
    """`error` is the norm of what quantising changed, over that of the weight."""

    name: str
    shape: tuple[int, ...]
    error: float


class Summary(NamedTuple):
    layers: list[Layer]
    skipped: dict[str, str]
    """Each tensor of two or more axes that was copied as it was, and why."""
    bytes_before: int
    bytes_after: int


def quantize(
    model: str | os.PathLike[str],
    scheme: str,
    output: str | os.PathLike[str],
    *,
    skip: Sequence[str] = (),
    device: Device | str | None = None,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Summary:
    """Quantise a model's linear layers into a new folder. `skip` has shell patterns of others to keep."""
    if (convention := CONVENTIONS.get(str(scheme).lower())) is None:
        raise unknown("scheme for a checkpoint", scheme, CONVENTIONS)
    folder = free_folder(output)
    source, skip = Model.find(model), [skip] if isinstance(skip, str) else skip
    if os.path.isfile(path := Path(os.path.expanduser(model))):
        require_all_shards([path])
    scales = (name for name in source.tensors if name.endswith((".weight_scale", ".weight_scale_inv", ".qweight")))
    if "quantization_config" in source.config or any(scales):
        raise InputError(f"{model} is quantised already; start from the original weights.")
    reasons = {name: reason_to_skip(name, stored.entry, convention, skip) for name, stored in source.tensors.items()}
    skipped = {name: why for name, why in reasons.items() if why and len(source.tensors[name].entry.shape) > 1}
    if all(reasons.values()):
        listed = "".join(f"\n  {name}: {why}" for name, why in list(skipped.items())[:10])
        raise InputError(f"No tensor of {model} fits {scheme}: it takes matrices of floats named LAYER.weight.{listed}")

    job = _Job(source, convention, [name for name, why in reasons.items() if not why], get_device(device), progress)
    ignored = {layer_of(name, source.tensors[name].entry) for name in skipped} | {"lm_head"}
    with drafted(folder) as draft:
        files = job.write_shards(draft)
        for path in source.companions:
            shutil.copyfile(path, draft / path.name)
        config = source.config | {"quantization_config": convention.config(sorted(filter(None, ignored)))}
        (draft / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        if len(set(files.values())) > 1:
            index = {"metadata": {"total_size": job.written}, "weight_map": files}
            (draft / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    return Summary(job.layers, skipped, job.total, job.written)


class _Job:
    def __init__(
        self, source: Model, convention: Convention, chosen: list[str], device: Device, progress: Callable[..., object]
    ) -> None:
        self._tensors, self._convention, self._device, self._progress = source.tensors, convention, device, progress
        self._chosen = {name: fused_with(name.removesuffix(".weight")) for name in chosen}
        self._largest = cache(lambda name: largest_magnitude(self._finite(name), device))
        self.layers: list[Layer] = []
        self.total, self.written = sum(stored.entry.size for stored in source.tensors.values()), 0

    def _entries(self, name: str) -> dict[str, Entry]:
        if name not in self._chosen:
            return {name: self._tensors[name].entry}
        parts = self._convention.entries(self._tensors[name].entry)
        return {name.removesuffix("weight") + part: entry for part, entry in parts.items()}

    def write_shards(self, folder: Path) -> dict[str, str]:
        """One for each of the source's. Gives the file of each tensor."""
        shards: dict[Path, dict[str, Stored]] = {}
        for name, stored in self._tensors.items():
            shards.setdefault(stored.path, {})[name] = stored
        files, done = dict[str, str](), 0
        for number, shard in enumerate(shards.values(), 1):
            file_name = f"model{f'-{number:05}-of-{len(shards):05}' * (len(shards) > 1)}.safetensors"
            entries = {new: entry for name in shard for new, entry in self._entries(name).items()}
            files |= dict.fromkeys(entries, file_name)
            self.written += sum(entry.size for entry in entries.values())
            with (folder / file_name).open("wb") as file:
                writer = Writer(file, entries)
                for name, stored in shard.items():
                    self._progress(done, self.total)
                    self._quantize(name, writer) if name in self._chosen else writer.copy(name, stored)
                    done += stored.entry.size
                file.flush()
                os.fsync(file.fileno())
        self._progress(done, self.total)
        return files

    def _finite(self, name: str) -> NDArray[Any]:
        if not np.isfinite(weight := self._tensors[name].read()).all():
            raise InputError(f"{name} holds NaN or an infinity; repair it, or keep it as it is with --skip {name}.")
        return weight

    def _quantize(self, name: str, writer: Writer) -> None:
        weight, scheme = self._finite(name), self._convention.scheme
        kin = [other for other, group in self._chosen.items() if group == self._chosen[name]]
        shared = max(map(self._largest, kin)) if scheme.two_level and len(kin) > 1 else None
        q = ops.quantize(weight, scheme, absmax=shared, device=self._device)
        parts = [q.data, q.stored_scales, *(buffer.numpy()[1:] for buffer in q._buffers[2:])]
        for (new, entry), part in zip(self._entries(name).items(), parts, strict=True):
            wanted = formats.to_numpy(formats.from_safetensors(entry.dtype))
            writer.write(new, part.astype(wanted) if part.dtype == np.float32 else part)
        self.layers.append(Layer(name.removesuffix(".weight"), weight.shape, _error(weight, ops.dequantize(q))))


def _error(weight: NDArray[Any], restored: NDArray[Any]) -> float:
    change = size = 0.0
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        rows = weight[start : start + _ROWS_AT_ONCE].astype(np.float64)
        change += float(np.square(rows - restored[start : start + _ROWS_AT_ONCE]).sum())
        size += float(np.square(rows).sum())
    return math.sqrt(change / size) if size else 0.0
