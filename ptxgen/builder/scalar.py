"""Selecting, packing and unpacking: the moves whose types the table alone cannot give."""

from collections.abc import Sequence
from typing import Any, overload

from ptxgen.builder.base import Base
from ptxgen.builder.pointers import Ptr, require_pointer
from ptxgen.builder.values import Reg, Registers, T, as_operand, compute, fresh, require_type, type_of, use
from ptxgen.errors import BuildError
from ptxgen.ir.nodes import Vector
from ptxgen.isa.types import plain, pred, raw, sized, u8, u16


class Scalars(Base):
    @overload
    def selp(self, a: Reg[T] | float, b: Reg[T] | float, condition: Reg[pred]) -> Reg[T]: ...
    @overload
    def selp(self, a: Ptr[T], b: Ptr[T], condition: Reg[pred]) -> Ptr[T]: ...
    def selp(self, a: Any, b: Any, condition: Reg[pred]) -> Reg[Any] | Ptr[Any]:
        """Return `a` where `condition` holds, and else `b`. They are registers, numbers or two pointers."""
        if isinstance(a, Ptr):
            other = require_pointer(b, a.space, a.element)
            return Ptr(a.element, a.space, self.selp(a.address, other.address, condition))
        emitter, type_ = self._emitter, type_of(a, b)
        if type_ is pred:
            raise BuildError("PTX cannot select between predicates; write (c & a) | (~c & b).")
        sources, test = [as_operand(emitter, x, type_) for x in (a, b)], as_operand(emitter, condition, pred)
        if type_.bits > 8:
            return compute(emitter, type_, f"selp.{plain(type_)}", *sources, test)
        halves = [compute(emitter, u16, "cvt.u16.u8", source)._name for source in sources]
        return compute(emitter, u8, "cvt.u8.u16", compute(emitter, u16, "selp.u16", *halves, test)._name).view(type_)

    def pack(self, parts: Sequence[Reg[Any]]) -> Reg[Any]:
        """Return the bits of two or four registers as one register, with the first in the lowest bits."""
        if not isinstance(parts, Sequence):
            raise BuildError("k.pack takes a list of registers, the lowest first.")
        emitter, type_ = self._emitter, type_of(*parts)
        if len(parts) not in (2, 4) or type_.bits * len(parts) not in (16, 32, 64, 128):
            raise BuildError(f"Two or four parts pack into 16 to 128 bits; {len(parts)} of {type_} do not.")
        whole = sized("bits", type_.bits * len(parts))
        names = (as_operand(emitter, x if isinstance(x, Reg) else self.mov(type_, x), type_) for x in parts)
        return compute(emitter, whole, f"mov.{whole}", Vector(tuple(names)))

    def unpack(self, whole: Reg[Any], part: type[T]) -> tuple[Reg[T], ...]:
        """Return a register split into two or four registers of the type `part`, the lowest first."""
        emitter, type_ = self._emitter, type_of(whole)
        count = type_.bits // require_type(part).bits
        if count not in (2, 4):
            raise BuildError(f"A register unpacks into two or four parts; {type_} into {part} is not that.")
        parts = Registers(fresh(emitter, part) for _ in range(count))
        emitter.emit(f"mov.{raw(type_)}", Vector(tuple(x._name for x in parts)), use(emitter, whole))
        return parts
