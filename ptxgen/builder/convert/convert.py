"""The method `k.convert`."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar, overload

from ptxgen.builder.convert.bits import Emits, regroup, vector
from ptxgen.builder.convert.formats import FORMATS
from ptxgen.builder.convert.route import Route
from ptxgen.builder.values import Reg, Registers, T, as_operand, require_type, type_of
from ptxgen.errors import BuildError
from ptxgen.isa import types as t

Rounding = Literal["rn", "rz", "rp"] | None

_One = TypeVar("_One", bound=t.f32 | t.f16 | t.bf16 | t.e4m3 | t.e5m2 | t.e2m3 | t.e3m2 | t.e2m1 | t.ue8m0)
_Two = TypeVar("_Two", bound=t.f16x2 | t.bf16x2 | t.e4m3x2 | t.e5m2x2 | t.e2m3x2 | t.e3m2x2 | t.e2m1x2 | t.ue8m0x2)
_Four = TypeVar("_Four", bound=t.e4m3x4 | t.e5m2x4 | t.e2m3x4 | t.e3m2x4 | t.e2m1x4 | t.ue8m0x4)
_FromOne = TypeVar("_FromOne", bound=t.f32 | t.f16 | t.bf16 | t.e4m3 | t.e5m2 | t.e2m3 | t.e3m2 | t.e2m1 | t.ue8m0)
_FromTwo = TypeVar(
    "_FromTwo", bound=t.f16x2 | t.bf16x2 | t.e4m3x2 | t.e5m2x2 | t.e2m3x2 | t.e3m2x2 | t.e2m1x2 | t.ue8m0x2
)
_FromFour = TypeVar("_FromFour", bound=t.e4m3x4 | t.e5m2x4 | t.e2m3x4 | t.e3m2x4 | t.e2m1x4 | t.ue8m0x4)
_Four_ = tuple[Reg[T], Reg[T], Reg[T], Reg[T]]

_ELEMENTS = (*FORMATS, t.ue8m0)


class Conversions(Emits):
    @overload
    def convert(self, to: type[_One], x: Reg[_FromOne], *, rounding: Rounding = None) -> Reg[_One]: ...
    @overload
    def convert(self, to: type[_Two], x: Reg[_FromTwo], *, rounding: Rounding = None) -> Reg[_Two]: ...
    @overload
    def convert(self, to: type[_Four], x: Reg[_FromFour], *, rounding: Rounding = None) -> Reg[_Four]: ...
    @overload
    def convert(
        self, to: type[_One], x: Reg[_FromTwo], *, rounding: Rounding = None
    ) -> tuple[Reg[_One], Reg[_One]]: ...
    @overload
    def convert(self, to: type[_One], x: Reg[_FromFour], *, rounding: Rounding = None) -> _Four_[_One]: ...
    @overload
    def convert(
        self, to: type[_Two], x: Reg[_FromFour], *, rounding: Rounding = None
    ) -> tuple[Reg[_Two], Reg[_Two]]: ...
    @overload
    def convert(self, to: type[_Two], x: Reg[t.e2m1x8], *, rounding: Rounding = None) -> _Four_[_Two]: ...
    @overload
    def convert(self, to: type[T], x: Reg[t.e2m1x8], *, rounding: Rounding = None) -> tuple[Reg[T], ...]: ...
    @overload
    def convert(self, to: type[T], x: Sequence[Reg[Any]], *, rounding: Rounding = None) -> list[Reg[T]]: ...
    def convert(self, to: Any, x: Any, *, rounding: Rounding = None) -> Any:
        """Convert floats to the type `to`, on any target: by `cvt` where it exists, and else in software.

        `x` is a register or a list of them, lowest element first. A list returns a list. A register returns a register,
        or a tuple if `to` holds fewer elements. Values round to nearest even, and saturate in fp8, fp6 and fp4; ue8m0
        rounds up, or with `rounding="rz"` down.
        """
        registers = list(x) if isinstance(x, Sequence) else [x]
        source, to = type_of(*registers), require_type(t.TYPES.get(str(to)) or to)
        for type_ in (source, to):
            if type_.element not in _ELEMENTS or type_ is t.f32x2 or type_ is not vector(type_.element, type_.lanes):
                way_out = "say what its bits are with x.view" if type_.kind == "bits" else "k.cvt has the others"
                raise BuildError(
                    f"k.convert takes {', '.join(map(str, _ELEMENTS))} and their packs, not {type_}; {way_out}."
                )
        count = len(registers) * source.lanes
        if count % to.lanes:
            raise BuildError(
                f"A {to} holds {to.lanes} elements, which {count} do not fill; pass a multiple, as a list."
            )
        allowed = ("rp", "rz") if to.element is t.ue8m0 else ("rn",)
        if rounding not in (None, *allowed):
            raise BuildError(f"k.convert rounds to {to} with {' or '.join(allowed)}, not {rounding!r}; see k.cvt.")
        registers = [value.get() if isinstance(value, Reg) else self.mov(source, value) for value in registers]
        for register in registers:
            as_operand(self._emitter, register, source)
        converted = Route(self, count, source.element, to.element, rounding or allowed[0]).run(registers, to.element)
        results = regroup(self, converted, to, count)
        return results if isinstance(x, Sequence) else results[0] if len(results) == 1 else Registers(results)
