"""The scalar instructions that no operator spells."""

from collections.abc import Sequence
from typing import Any, Literal, overload

from ptxgen.builder.base import Base, require_type
from ptxgen.builder.pointers import Ptr, require_pointer
from ptxgen.builder.values import Reg, T, as_operand, compute, type_of
from ptxgen.errors import BuildError
from ptxgen.isa.types import Type, f32, is_integer, plain, pred, raw, sized, u32

_WHOLE_WARP = 0xFFFFFFFF


class Scalars(Base):
    def _uniform(self, opcode: str, *sources: object) -> Reg[Any]:
        """An instruction whose operands and result all have one type."""
        type_ = type_of(*sources)
        return compute(self._emitter, type_, f"{opcode}.{type_}", *(as_operand(source, type_) for source in sources))

    def fma(self, a: Reg[f32] | float, b: Reg[f32] | float, c: Reg[f32] | float) -> Reg[f32]:
        """`a * b + c`, rounded once."""
        return self._uniform("fma.rn", a, b, c)

    def min(self, a: Reg[T] | float, b: Reg[T] | float, *, nan: bool = False) -> Reg[T]:
        """A NaN is ignored, unless `nan` asks that it win."""
        return self._uniform("min.NaN" if nan else "min", a, b)

    def max(self, a: Reg[T] | float, b: Reg[T] | float, *, nan: bool = False) -> Reg[T]:
        """A NaN is ignored, unless `nan` asks that it win."""
        return self._uniform("max.NaN" if nan else "max", a, b)

    def sqrt(self, a: Reg[f32]) -> Reg[f32]:
        return self._uniform("sqrt.rn", a)

    def rcp(self, a: Reg[f32]) -> Reg[f32]:
        return self._uniform("rcp.rn", a)

    def ex2(self, a: Reg[f32]) -> Reg[f32]:
        """Two to the power of `a`, approximately."""
        return self._uniform("ex2.approx", a)

    def mul_wide(self, a: Reg[T] | int, b: Reg[T] | int) -> Reg[Any]:
        """The whole product, at twice the width."""
        type_ = type_of(a, b)
        if not is_integer(type_) or type_.bits not in (16, 32):
            raise BuildError(f"mul_wide takes integers of 16 or 32 bits, not {type_}.")
        wide = sized(type_.kind, 2 * type_.bits)
        return compute(self._emitter, wide, f"mul.wide.{type_}", as_operand(a, type_), as_operand(b, type_))

    def prmt(self, a: Reg[T] | int, b: Reg[T] | int, selectors: Reg[u32] | int) -> Reg[T]:
        """Each nibble of `selectors` picks one of the eight bytes of `b:a`."""
        type_: Any = type_of(a, b, selectors)
        sources = as_operand(a, type_), as_operand(b, type_), as_operand(selectors, u32)
        return compute(self._emitter, type_, "prmt.b32", *sources)

    @overload
    def selp(self, a: Reg[T] | float, b: Reg[T] | float, condition: Reg[pred]) -> Reg[T]: ...
    @overload
    def selp(self, a: Ptr[T], b: Ptr[T], condition: Reg[pred]) -> Ptr[T]: ...
    def selp(self, a: Any, b: Any, condition: Reg[pred]) -> Reg[Any] | Ptr[Any]:
        """`a` where `condition` holds, else `b`."""
        if isinstance(a, Ptr):
            other = require_pointer(b, a.space, a.element)
            return Ptr(a.element, a.space, self.selp(a._register(), other._register(), condition))
        type_ = type_of(a, b)
        sources = as_operand(a, type_), as_operand(b, type_), as_operand(condition, pred)
        return compute(self._emitter, type_, f"selp.{plain(type_)}", *sources)

    def pack(self, parts: Sequence[Reg[Any]]) -> Reg[Any]:
        """Two or four registers as the bits of one; the first is the lowest."""
        type_ = type_of(*parts)
        if len(parts) not in (2, 4) or type_.bits * len(parts) not in (16, 32, 64):
            raise BuildError(f"Two or four parts pack into 16, 32 or 64 bits; {len(parts)} of {type_} do not.")
        whole = sized("bits", type_.bits * len(parts))
        return compute(self._emitter, whole, f"mov.{whole}", [as_operand(part, type_) for part in parts])

    def unpack(self, whole: Reg[Any], part: type[T]) -> tuple[Reg[T], ...]:
        """The inverse of `pack`."""
        type_: Type = type_of(whole)
        count = type_.bits // require_type(part).bits
        if count not in (2, 4):
            raise BuildError(f"A register unpacks into two or four parts; {type_} into {part} is not that.")
        parts = self._results(part, count, None)
        self._emitter.emit(f"mov.{raw(type_)}", parts, whole)
        return parts

    def shfl(self, mode: Literal["up", "down", "bfly", "idx"], value: Reg[T], lane: Reg[u32] | int) -> Reg[T]:
        """`value` as another lane of the warp holds it. All the warp's threads must take part."""
        type_: Any = type_of(value)
        clamp = 0 if mode == "up" else 31
        return compute(self._emitter, type_, f"shfl.sync.{mode}.b32", value, as_operand(lane, u32), clamp, _WHOLE_WARP)
