"""A quantised weight in a model's files: its scheme and shape from the headers alone, and then its arrays."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ptxgen.checkpoints.activations import Activations
from ptxgen.checkpoints.container import Stored
from ptxgen.checkpoints.conventions import Convention
from ptxgen.checkpoints.packings import AS_OURS
from ptxgen.checkpoints.settings import Rule
from ptxgen.checkpoints.uploading import Uploader
from ptxgen.errors import InputError
from ptxgen.formats.schemes import SCHEMES, Block, Scheme
from ptxgen.layout.scales import ATOM_ROWS

_USUAL_BLOCK = 128, 128


class Arrays(NamedTuple):
    """The first arguments of `QuantizedTensor.from_parts`, with the scales in the plain layout."""

    scheme: Scheme
    data: Any
    scales: Any
    global_scale: Any


class StoredWeight:
    """The weight `name`, which follows one of `candidates`. Making this checks its tensors' dtypes and shapes."""

    def __init__(self, name: str, tensors: Mapping[str, Stored], candidates: Sequence[Convention], rule: Rule) -> None:
        self._rule, layer = rule, name.removesuffix(".weight")
        if f"{layer}.pre_quant_scale" in tensors:
            raise InputError("Its input is rescaled by a pre_quant_scale, which is not supported.")
        found = {
            each: {role: tensors[x] for role, x in each.names(name).items() if x in tensors} for each in candidates
        }
        if not (fitting := [each for each in candidates if _fits(each, found[each])]):
            held = {
                part.name.removeprefix(f"{layer}."): part.entry for parts in found.values() for part in parts.values()
            }
            listed = ", ".join(f"{key} of {entry.dtype}" for key, entry in held.items())
            raise InputError(f"It is stored as {listed}, which is no convention that the model's config.json allows.")
        self._convention = convention = fitting[0]
        self.parts = found[convention]
        self._value = convention.value or f"q{rule.bits}f"
        if not (convention.value or rule.bits):
            raise InputError("The model's config.json does not say how many bits its codes have.")
        if convention.tensor_scale and "tensor_scale" not in self.parts:
            raise InputError(f"NVFP4 needs one positive {_last(convention.names(name)['tensor_scale'])}.")
        if convention.zeros and rule.bits and not rule.symmetric and "zeros" not in self.parts:
            raise InputError(f"The model's files lack its {_last(convention.names(name)['zeros'])}.")
        self.scheme.data_shape(self.shape)

    @property
    def _bits(self) -> int:
        return Scheme(self._value).values.bits

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of its values, `[N, K]` or `[experts, N, K]`."""
        convention, codes = self._convention, self.parts["codes"].entry
        sizes = list(codes.shape)
        if convention.method == "mxfp4" and len(sizes) > 2:  # Each group has an axis of its own.
            sizes[-2:] = [sizes[-2] * sizes[-1]]
        if len(sizes) not in ((2, 3) if convention.stacks else (2,)) or 0 in sizes:
            raise InputError(f"Its codes are {codes.shape}, which is no matrix.")
        sizes[convention.packing.packed_axis] *= codes.bits // self._bits
        return tuple(sizes[::-1] if convention.packing.transposed else sizes)

    @cached_property
    def scheme(self) -> Scheme:
        """Its scheme, in the layout that the kernels read best."""
        convention, scales = self._convention, self.parts["scales"].entry
        sizes = scales.shape[::-1] if convention.packing.transposed else scales.shape
        sizes = (*sizes, 1, 1)[: max(2, len(sizes))]
        if convention.preset:
            in_whole_atoms = len(self.shape) == 2 or self.shape[-2] % ATOM_ROWS == 0
            options = [SCHEMES[convention.preset].but(layout="interleaved" if in_whole_atoms else "plain")]
        else:
            scale = "f32" if self._value == "e4m3" else scales.dtype.lower()
            has_zeros = "zeros" in self.parts and not self._rule.symmetric and self._value != "e4m3"
            options = [Scheme(self._value, block, scale, zero_point=has_zeros) for block in self._blocks(sizes[-1])]
        for scheme in options:
            if scheme.scale_shape(self.shape) == sizes:
                return scheme
        wanted = convention.preset or "the groups or blocks that are read"
        raise InputError(f"It is {self.shape} with scales of {scales.shape}, which is none of {wanted}.")

    def _blocks(self, groups: int) -> list[Block]:
        """The granularities that its scales may have. Small weights fit several, so the configuration's comes first."""
        depth, stated = self.shape[-1], [self._rule.block] if self._rule.block else []
        by_shape = [(1, depth // groups)] if groups and depth % groups == 0 else []
        return [*stated, (None, None), (1, None), *([] if stated else [_USUAL_BLOCK, *by_shape])]

    def read(self, uploader: Uploader | None = None) -> Arrays:
        """With an uploader, codes that need no repacking go straight to its device."""
        scheme, packing, (*outer, _) = self.scheme.but(layout="plain"), self._convention.packing, self.shape
        self._check_order()
        codes, scales = self.parts["codes"], self.parts["scales"].read()
        data: Any
        if uploader and packing is AS_OURS and codes.entry.shape[:-1] == tuple(outer):
            data = uploader.array(codes)
        else:
            data = packing.codes(codes.read(), self._bits).reshape(*outer, -1)
            data = data.view(np.int8) if self._value == "q8f" else data
        scales = np.ascontiguousarray(scales.T if packing.transposed else scales).reshape(
            scheme.scale_shape(self.shape)
        )
        if scheme.scale == "f32":
            scales = (scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype == np.uint8 else scales).astype(np.float32)
        zeros = self._zeros(scales.shape) if "zeros" in self.parts else None
        if zeros is not None and zeros.any() and not scheme.zero_point:
            raise InputError("Its zero points are not all zero, though the model's config.json calls it symmetric.")
        if zeros is not None and scheme.zero_point:
            scales = np.stack([scales, zeros.astype(scales.dtype)], -1).reshape(len(scales), -1)
        return Arrays(scheme, data, scales, self._number("tensor_scale") if scheme.two_level else None)

    def _zeros(self, shape: tuple[int, ...]) -> NDArray[Any]:
        stored, packing = self.parts["zeros"], self._convention.packing
        is_packed = stored.entry.dtype == "I32" and len(stored.entry.shape) == 2 and stored.entry.size
        if is_packed and not self._convention.value:
            if (zeros := packing.zeros(stored.read(), self._bits)[: shape[0]]).shape == shape:
                return zeros
        elif stored.entry.dtype == "I8" and math.prod(stored.entry.shape) == math.prod(shape):
            return stored.read().reshape(shape)
        raise InputError(
            f"Its zero points, {stored.entry.shape} of {stored.entry.dtype}, do not fit scales of {shape}."
        )

    def _check_order(self) -> None:
        """Refuse a weight whose rows are padded, or whose columns are not in the order of their groups."""
        depth, parts = self.shape[-1], self.parts
        if "shape" in parts and (stated := parts["shape"].read().tolist()) != list(self.shape):
            raise InputError(f"Its weight_shape is {stated}, and its codes are {self.shape}; padded rows are not read.")
        in_order = np.arange(depth) // (self.scheme.granularity[1] or depth)
        if "column_groups" in parts and not np.array_equal(parts["column_groups"].read(), in_order):
            raise InputError("Its g_idx reorders its columns, as desc_act does, which is not implemented.")

    def _number(self, role: str) -> np.float32:
        """Read a scale that is one number."""
        given = self.parts[role].read()
        with np.errstate(over="ignore", divide="ignore"):
            number = np.float32(given.item() if given.size == 1 else 0)
            number = 1 / number if self._convention.inverts else number
        if not 0 < number < np.inf:
            raise InputError(f"It needs one positive {_last(self.parts[role].name)}.")
        return number

    def activations(self) -> Activations | None:
        """How the checkpoint quantises the weight's input, if it does."""
        is_calibrated = "input_scale" in self.parts
        implied = {"e2m1": "nvfp4" * self.scheme.two_level, "e4m3": "fp8"}.get(self._value, "") * is_calibrated
        if not (scheme := self._rule.activations or implied):
            return None
        return Activations.of(scheme, float(self._number("input_scale")) if is_calibrated else None)


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _fits(convention: Convention, parts: Mapping[str, Stored]) -> bool:
    dtypes = {role: part.entry.dtype for role, part in parts.items()}
    return dtypes.get("codes") in convention.code_dtypes and dtypes.get("scales") in convention.scale_dtypes
