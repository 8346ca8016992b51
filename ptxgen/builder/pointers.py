"""Typed addresses. Adding a constant costs nothing: it ends up in the instruction's offset."""

import numbers
from typing import Any, Generic, NoReturn, Self

from ptxgen.builder.emitter import At
from ptxgen.builder.values import Reg, T, U, Var, compute
from ptxgen.errors import BuildError
from ptxgen.isa.types import Type, integer_range, is_integer, s32, s64, sized


class Ptr(Generic[T]):
    """An immutable address in global or shared memory. `ptr + n` is `n` elements further on."""

    __slots__ = ("_base", "_offset", "element", "space")
    __array_ufunc__ = None

    def __init__(self, element: type[T], space: str, base: Reg[Any], offset: int = 0) -> None:
        if element.kind == "pred":
            raise BuildError("Memory cannot hold a pred; store a u8 made with k.selp.")
        self.element, self.space, self._base, self._offset = element, space, base, offset

    def get(self) -> "Ptr[T]":
        """The address as of now."""
        return self

    def view(self, element: type[U]) -> "Ptr[U]":
        """The same address, holding another type."""
        now = self.get()
        return Ptr(element, now.space, now._base, now._offset)

    def __add__(self, index: Reg[Any] | int) -> "Ptr[T]":
        return self._moved(index, self.element.bits // 8)

    __radd__ = __add__

    def __sub__(self, index: Reg[Any] | int) -> "Ptr[T]":
        return self._moved(index, -(self.element.bits // 8))

    def _moved(self, index: object, stride: int) -> "Ptr[T]":
        if isinstance(index, numbers.Integral):
            now = self.get()
            return Ptr(now.element, now.space, now._base, now._offset + int(index) * stride)
        if not isinstance(index, Reg) or not is_integer(index.type):
            raise BuildError(f"A pointer moves by a whole number or an integer register, not by {index!r}.")
        emitter, address = self._base._emitter, self._base.type
        if stride > 0 and (address.bits, index.type.bits) == (64, 32):
            base = compute(emitter, address, f"mad.wide.{index.type}", index, stride, self._base)
        else:
            if index.type.bits != address.bits:
                resized = sized(index.type.kind, address.bits)
                index = compute(emitter, resized, f"cvt.{resized}.{index.type}", index)
            base = compute(emitter, address, f"mad.lo.s{address.bits}", index, stride, self._base)
        return Ptr(self.element, self.space, base, self._offset)

    def _register(self) -> Reg[Any]:
        """The whole address, offset and all."""
        limits = integer_range(s64 if self.space == "global" else s32)
        if self._offset not in limits:
            raise BuildError(f"An offset of {self._offset} bytes is beyond any {self.space} address.")
        return self._base + self._offset

    def _operand(self) -> At:
        """An instruction's own offset has 32 bits."""
        return At(self._base, self._offset) if self._offset in integer_range(s32) else At(self._register())

    def __getitem__(self, *_: object) -> NoReturn:
        raise BuildError("Memory is read with k.ld(ptr + i) and written with k.st(ptr + i, value).")

    __setitem__ = __getitem__

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.element}]({self.space}, {self._base._name}+{self._offset})"


class PtrVar(Ptr[T]):
    """A pointer that can be assigned to, with `set`, `+=` or `-=`."""

    __slots__ = ()
    _base: Var[Any]

    def get(self) -> Ptr[T]:
        return Ptr(self.element, self.space, self._base.get())

    def set(self, pointer: Ptr[T]) -> None:
        self._base.set(require_pointer(pointer, self.space, self.element)._register())

    def __iadd__(self, index: Reg[Any] | int) -> Self:
        self.set(Ptr(self.element, self.space, self._base) + index)
        return self

    def __isub__(self, index: Reg[Any] | int) -> Self:
        self.set(Ptr(self.element, self.space, self._base) - index)
        return self


def require_pointer(pointer: object, space: str | None = None, element: Type | None = None) -> Ptr[Any]:
    if not isinstance(pointer, Ptr):
        raise BuildError(f"Expected a pointer, not {pointer!r}; one comes from a Ptr argument or from k.shared.")
    if space not in (None, pointer.space):
        raise BuildError(f"Expected a pointer to {space} memory, not to {pointer.space} memory.")
    if element not in (None, pointer.element):
        raise BuildError(f"Expected a Ptr[{element}], not a Ptr[{pointer.element}]; use ptr.view({element}).")
    return pointer
