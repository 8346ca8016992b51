"""Writing a model as a quantised checkpoint, a tensor at a time."""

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
from ptxgen.checkpoints.conventions import CONVENTIONS
from ptxgen.checkpoints.drafts import drafted, free_folder
from ptxgen.checkpoints.outputs import OUTPUTS, WITH_EXPERTS, Output
from ptxgen.checkpoints.selection import fused_with, is_expert, layer_of, reason_to_skip
from ptxgen.checkpoints.settings import MODELOPT_FILE
from ptxgen.checkpoints.source import CONFIG, INDEX, Model, require_all_shards
from ptxgen.errors import InputError, unknown
from ptxgen.ops.cast import largest_magnitude
from ptxgen.runtime.device import Device
from ptxgen.runtime.select import get_device

_ROWS_AT_ONCE = 1024
_UNIT_SCALE = 448.0 * 6
"""The largest magnitude that gives NVFP4 a tensor scale of 1."""
_WORST_EXPERT = 0.15
"""The most error that an expert may have for lack of a tensor scale. With one, NVFP4's is about 0.095."""


class Layer(NamedTuple):
    """A quantised layer. `error` is the norm of what quantising changed, divided by the norm of the weight."""

    name: str
    shape: tuple[int, ...]
    error: float


class Summary(NamedTuple):
    """What `quantize` did. The sizes are those of all the model's tensors."""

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
    """Quantise a model's linear layers, and write it into the new or empty folder `output`.

    `model` is a safetensors file, a folder or a hub name. `skip` holds shell patterns of layers to keep as they are,
    and `progress` is called with the bytes read so far and in all. Returns the quantised `layers` with their errors,
    the tensors that were `skipped` and why, and `bytes_before` and `bytes_after`.
    """
    if (written := OUTPUTS.get(str(scheme).lower())) is None:
        raise unknown("scheme for a checkpoint", scheme, OUTPUTS)
    folder = free_folder(output)
    source, skip = Model.find(model), [skip] if isinstance(skip, str) else skip
    if os.path.isfile(path := Path(os.path.expanduser(model))):
        require_all_shards([path])
    if _is_quantized(source):
        raise InputError(f"{model} is quantised already; start from the original weights.")
    reasons = {name: reason_to_skip(name, x.entry, written.scheme, skip) for name, x in source.tensors.items()}
    skipped = {name: why for name, why in reasons.items() if why and len(source.tensors[name].entry.shape) > 1}
    if all(reasons.values()):
        listed = "".join(f"\n  {name}: {why}" for name, why in list(skipped.items())[:10])
        raise InputError(f"No tensor of {model} fits {scheme}: it takes matrices of floats named LAYER.weight.{listed}")

    if any(is_expert(name) and not why for name, why in reasons.items()):
        if written.preset not in WITH_EXPERTS:
            raise InputError(f"transformers cannot load experts in {scheme}; use {', '.join(WITH_EXPERTS)}.")
        written = WITH_EXPERTS[written.preset]

    job = _Job(source, written, [name for name, why in reasons.items() if not why], get_device(device), progress)
    ignored = {layer_of(name, source.tensors[name].entry) for name in skipped} | {"lm_head"}
    with drafted(folder) as draft:
        files = job.write_shards(draft)
        for path in source.companions:
            shutil.copyfile(path, draft / path.name)
        config = source.config | {"quantization_config": written.config(sorted(filter(None, ignored)))}
        (draft / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        if len(set(files.values())) > 1:
            index = {"metadata": {"total_size": job.written}, "weight_map": files}
            (draft / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    return Summary(job.layers, skipped, job.total, job.written)


def _is_quantized(source: Model) -> bool:
    weights = ((each, each.weight_of(name)) for each in CONVENTIONS for name in source.tensors)
    has_codes = any(name and each.names(name)["codes"] in source.tensors for each, name in weights)
    is_modelopt = any(path.name == MODELOPT_FILE for path in source.companions)
    return bool(source.config.get("quantization_config")) or is_modelopt or has_codes


class _Job:
    def __init__(
        self, source: Model, output: Output, chosen: list[str], device: Device, progress: Callable[..., object]
    ) -> None:
        self._tensors, self._output, self._device, self._progress = source.tensors, output, device, progress
        groups: dict[str, list[str]] = {}
        for name in chosen:
            groups.setdefault(fused_with(name.removesuffix(".weight")), []).append(name)
        self._chosen = {name: group for group in groups.values() for name in group}
        """Each weight to quantise, and those that share its tensor scale, itself among them."""
        self._largest = cache(lambda name: largest_magnitude(self._finite(name), device))
        self.layers: list[Layer] = []
        self.total, self.written = sum(stored.entry.size for stored in source.tensors.values()), 0

    def _entries(self, name: str) -> dict[str, Entry]:
        if name not in self._chosen:
            return {name: self._tensors[name].entry}
        return self._output.entries(name, self._tensors[name].entry)

    def write_shards(self, folder: Path) -> dict[str, str]:
        """Write a shard for each of the source's, and return the file's name for each tensor."""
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
        weight, scheme = self._finite(name), self._output.scheme
        # transformers ignores the tensor scale of an expert, so that must be 1.
        is_unscaled = scheme.two_level and is_expert(name)
        kin = self._chosen[name]
        largest = _UNIT_SCALE if is_unscaled else max(map(self._largest, kin)) if scheme.two_level and kin[1:] else None
        # The recipe computes in the weight's own type, and in f16 the scales of small weights overflow or vanish.
        weight = weight.astype(np.float32) if weight.dtype == np.float16 or is_unscaled else weight
        q = ops.quantize(weight, scheme, absmax=largest, device=self._device)
        error = _error(weight, ops.dequantize(q))
        if is_unscaled and error > _WORST_EXPERT:
            raise InputError(
                f"{name} would be off by {error:.0%}: transformers ignores an expert's tensor scale, and these weights "
                "need one. Use mxfp4 or fp8, or quantise the loaded model with ptxgen.nn.quantize_."
            )
        parts = [q.data, q.stored_scales, *(buffer.numpy()[1:] for buffer in q._buffers[2:])]
        for (new, entry), part in zip(self._entries(name).items(), parts, strict=True):
            wanted = formats.to_numpy(formats.from_safetensors(entry.dtype))
            writer.write(new, part.astype(wanted) if part.dtype == np.float32 else part)
        self.layers.append(Layer(name.removesuffix(".weight"), weight.shape, error))


def _error(weight: NDArray[Any], restored: NDArray[Any]) -> float:
    change = size = 0.0
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        rows = weight[start : start + _ROWS_AT_ONCE].astype(np.float64)
        change += float(np.square(rows - restored[start : start + _ROWS_AT_ONCE]).sum())
        size += float(np.square(rows).sum())
    return math.sqrt(change / size) if size else 0.0
