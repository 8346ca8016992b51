"""The two descriptors of `tcgen05`: their named fields, their bits, and which combinations exist."""

from collections.abc import Collection, Sequence
from typing import Self

from attrs import frozen

TENSOR_LANES, TENSOR_COLUMNS = 128, 512
"""The shape of a block's tensor memory, in cells of 32 bits."""
LANE_SHIFT = 16
"""A tensor memory address holds its lane above this bit, and its column below."""

_NARROW = {"e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4, "e2m1": 5}
OPERAND_CODES = {
    "f16": {"f16": 0, "bf16": 1},
    "tf32": {"tf32": 2},
    "f8f6f4": _NARROW,
    "i8": {"u8": 0, "s8": 1},
    "mxf8f6f4": _NARROW,
    "mxf4": {"e2m1": 1},
    "mxf4nvf4": {"e2m1": 1},
}
"""For each kind of MMA, the code of each type that A and B may have."""
_ACCUMULATOR_CODES = {"f16": 0, "f32": 1, "s32": 2}
_SCALE_CODES = {"ue4m3": 0, "ue8m0": 1}
_SHIFT_CODES = {0: 0, 8: 1, 16: 2, 32: 3}
_DENSE_K = {"f16": 16, "tf32": 8, "mxf4": 64, "mxf4nvf4": 64}
_FLAGS = {"sparse": 2, "negate_a": 13, "negate_b": 14, "transpose_a": 15, "transpose_b": 16}


class DescriptorError(ValueError):
    """A descriptor describes nothing that exists. The message is a clause, for the caller to place."""


def _require(name: str, value: object, allowed: Collection[object], context: str = "") -> None:
    if value not in (allowed if isinstance(value, int) else list(allowed)):
        if isinstance(allowed, range):
            choices = f"{allowed[0]} to {allowed[-1]}" + f" in steps of {allowed.step}" * (allowed.step > 1)
        else:
            choices = " or ".join(map(str, allowed))
        raise DescriptorError(f"{name} must be {choices}{context}, not {value}")


def _name_of(codes: dict[str, int], code: int) -> str:
    return next((name for name, known in codes.items() if known == code), f"code {code}")


@frozen(kw_only=True)
class MmaDescriptor:
    """The instruction descriptor of `tcgen05.mma`: the shape and types of one MMA."""

    kind: str
    m: int
    n: int
    a: str
    b: str
    d: str = "f32"
    scale_type: str | None = None
    scale_a_id: int = 0
    scale_b_id: int = 0
    transpose_a: bool = False
    transpose_b: bool = False
    negate_a: bool = False
    negate_b: bool = False
    saturate: bool = False
    sparse: bool = False
    selector: int = 0
    max_shift: int = 0
    k96: bool = False

    @property
    def is_scaled(self) -> bool:
        return self.kind.startswith("mx")

    @property
    def is_packed(self) -> bool:
        """Whether a byte of A and B holds two elements."""
        return self.kind.startswith("mxf4")

    @property
    def k(self) -> int:
        return 96 if self.k96 else _DENSE_K.get(self.kind, 32) << self.sparse

    def encode(self) -> int:
        codes = OPERAND_CODES[self.kind]
        bits = codes[self.a] << 7 | codes[self.b] << 10 | self.n >> 3 << 17 | self.m >> 4 << 24
        bits |= sum(bool(getattr(self, name)) << bit for name, bit in _FLAGS.items())
        if self.scale_type:
            scaling = self.scale_b_id << 4 | _SCALE_CODES[self.scale_type] << 23 | self.scale_a_id << 29
            return bits | scaling | self.k96 << 31
        plain = self.selector | self.saturate << 3 | _ACCUMULATOR_CODES[self.d] << 4
        return bits | plain | _SHIFT_CODES[self.max_shift] << 30

    @classmethod
    def decode(cls, kind: str, bits: int) -> Self:
        """The fields that the bits hold, whether or not they are valid."""
        fields: dict[str, object] = {name: bool(bits >> bit & 1) for name, bit in _FLAGS.items()}
        fields |= {name: _name_of(OPERAND_CODES[kind], bits >> bit & 7) for name, bit in (("a", 7), ("b", 10))}
        if kind.startswith("mx"):
            fields |= {"scale_type": _name_of(_SCALE_CODES, bits >> 23 & 1), "k96": bool(bits >> 31 & 1)}
            fields |= {"scale_a_id": bits >> 29 & 3, "scale_b_id": bits >> 4 & 3}
        else:
            fields |= {"d": _name_of(_ACCUMULATOR_CODES, bits >> 4 & 3), "saturate": bool(bits >> 3 & 1)}
            fields |= {"selector": bits & 3, "max_shift": list(_SHIFT_CODES)[bits >> 30 & 3]}
        return cls(kind=kind, m=(bits >> 24 & 31) << 4, n=(bits >> 17 & 63) << 3, **fields)  # type: ignore[arg-type]

    @classmethod
    def of(cls, name: str, qualifiers: tuple[str, ...], bits: int) -> Self:
        """Return the fields of the descriptor that an instruction is given, or raise a `DescriptorError`."""
        kind = next(word for word in qualifiers if word.startswith("kind::")).removeprefix("kind::")
        fields = cls.decode(kind, bits)
        fields._check_against(name, qualifiers)
        return fields

    def check_fields(self) -> None:
        """Raise a `DescriptorError` unless some MMA of this kind takes these fields."""
        _require("kind", self.kind, OPERAND_CODES)
        kind, context = self.kind, f" for kind::{self.kind}"
        _require("a", self.a, OPERAND_CODES[kind], context)
        _require("b", self.b, OPERAND_CODES[kind], context)
        has_halves = kind == "f8f6f4" or self.a == self.b == "f16"
        _require("d", self.d, ["s32"] if kind == "i8" else ["f32", "f16"][: 1 + has_halves], f" for {self.a} factors")
        scale_types = ["ue8m0", "ue4m3"][: 1 + (kind == "mxf4nvf4")] if self.is_scaled else [None]
        _require("scale_type", self.scale_type, scale_types, context)
        for name in ("scale_a_id", "scale_b_id"):
            _require(name, getattr(self, name), range(4) if self.is_scaled else [0], context)
        _require("selector", self.selector, range(4) if self.sparse and kind in ("f16", "tf32") else [0], context)
        _require("max_shift", self.max_shift, [0] if self.is_scaled else _SHIFT_CODES, context)
        _require("m", self.m, (128, 256) if self.is_scaled else (32, 64, 128, 256), context)
        _require("n", self.n, range(8, 257, 8))
        lacking = {
            "transpose_a": self.is_packed,
            "transpose_b": self.is_packed,
            "negate_a": kind == "i8",
            "negate_b": kind == "i8",
            "saturate": kind != "i8",
            "k96": self.sparse or not self.is_packed,
        }
        for name, lacks in lacking.items():
            if lacks and getattr(self, name):
                raise DescriptorError(f"{name} does not exist{context}")

    def _check_against(self, name: str, qualifiers: tuple[str, ...]) -> None:
        """Raise a `DescriptorError` unless the instruction of this name and these qualifiers takes the descriptor."""
        self.check_fields()
        pair, stationary = "cta_group::2" in qualifiers, ".ws" in name
        context = " with .ws" if stationary else f" with .cta_group::{1 + pair}"
        _require("sparse", self.sparse, [name.endswith(".sp")], f" for {name}")
        if stationary:
            heights = [32, 64, 128]
            widths: Sequence[int] = [64, 128] if self.sparse else [64, 128, 256]
        else:
            needs_every_lane = (self.is_scaled and self.sparse) if pair else self.is_scaled or "ashift" in qualifiers
            heights = [128 << pair] if needs_every_lane else [64 << pair, 128 << pair]
            bytewise = self.kind == "i8" and (pair or self.n > 32)
            crosswise = self.transpose_b and self.kind not in ("f16", "tf32")
            step = 8 << pair << (bytewise or crosswise)
            widths = range(step, 257, step)
        _require("m", self.m, heights, context)
        _require("n", self.n, widths, context)
        if self.is_scaled:
            count = self.scales_per_row(qualifiers)
            if self.scale_type == "ue4m3" and count < 4:
                raise DescriptorError("ue4m3 scales need .block16 or .scale_vec::4X")
            for field in ("scale_a_id", "scale_b_id"):
                step = {2: 2, 4: 4, 6: 2}.get(count, 1)
                _require(field, getattr(self, field), list(range(0, 4, step)), f" with {count} scales to a row")

    def scales_per_row(self, qualifiers: tuple[str, ...]) -> int:
        """How many block scales one row of A has in an instruction with these qualifiers."""
        count = 4 if {"block16", "scale_vec::4X"} & set(qualifiers) else 2 if self.is_packed else 1
        return count * 3 // 2 if self.k96 else count


_SWIZZLE_CODES = {(0, 16): 0, (128, 32): 1, (128, 16): 2, (64, 16): 4, (32, 16): 6}
_VERSION = 1 << 46
OFFSET_LIMIT = 1 << 18
"""A matrix descriptor holds addresses and offsets below this, without their four lowest bits."""


@frozen(kw_only=True)
class MatrixDescriptor:
    """The shared memory descriptor of `tcgen05`: where a matrix starts and how it is laid out, all in bytes."""

    start: int = 0
    leading: int
    stride: int
    swizzle: int = 0
    atomicity: int = 16
    base_offset: int = 0
    absolute_leading: bool = False

    def encode(self) -> int:
        """The bits, or a `DescriptorError` if a field does not fit."""
        for name in ("start", "leading", "stride"):
            _require(name, getattr(self, name), range(0, OFFSET_LIMIT, 16))
        _require("swizzle", self.swizzle, (0, 32, 64, 128))
        _require("atomicity", self.atomicity, [16, 32][: 1 + (self.swizzle == 128)], f" with swizzle={self.swizzle}")
        _require("base_offset", self.base_offset, range(8))
        if self.absolute_leading and (self.swizzle, self.atomicity, self.base_offset) != (128, 16, 0):
            raise DescriptorError("an absolute leading address needs swizzle=128, atomicity=16 and no base offset")
        offsets = self.start >> 4 | self.leading >> 4 << 16 | self.stride >> 4 << 32
        modes = (
            self.base_offset << 49 | self.absolute_leading << 52 | _SWIZZLE_CODES[self.swizzle, self.atomicity] << 61
        )
        return offsets | _VERSION | modes

    @classmethod
    def decode(cls, bits: int) -> Self:
        """The fields, or a `DescriptorError` if the bits are no descriptor of `tcgen05`."""
        if bits >> 46 & 7 != 1:
            raise DescriptorError("bits 46 to 48 must hold 1; without that it is a descriptor for wgmma")
        modes = {code: mode for mode, code in _SWIZZLE_CODES.items()}
        _require("the swizzle code in bits 61 to 63", bits >> 61, sorted(modes))
        start, leading, stride = ((bits >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        swizzle, atomicity = modes[bits >> 61]
        return cls(
            start=start,
            leading=leading,
            stride=stride,
            swizzle=swizzle,
            atomicity=atomicity,
            base_offset=bits >> 49 & 7,
            absolute_leading=bool(bits >> 52 & 1),
        )
