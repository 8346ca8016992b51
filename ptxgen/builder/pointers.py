"""Typed addresses. Adding a constant costs nothing: it ends up in the instruction's offset."""

import numbers
from typing import Any, Generic, NoReturn, Self

from attrs import define

from ptxgen.builder.emitter import Emitter
from ptxgen.builder.values import Reg, T, U, Var, as_operand, compute, require_type, use
from ptxgen.errors import BuildError
from ptxgen.ir.nodes import Address
from ptxgen.ir.tensor_map import MapDescription
from ptxgen.isa.types import Type, b8, integer_range, is_integer, s32, s64, sized, u32

ARGUMENT_ALIGNMENT = 128
"""The alignment that a pointer argument is assumed to have. A launch checks it against the widest access."""

_OFFSETS = integer_range(s32)


@define
class Demands:
    """The alignment and the size that a kernel's accesses need of the array behind one of its arguments."""

    base: Reg[Any]
    alignment: int = 1
    least_bytes: int = 0


class Ptr(Generic[T]):
    """An immutable pointer to elements of type `T` in a state space. `ptr + n` is `n` elements further on.

    `element` is that type, and `space` the state space, such as "global" or "shared". A constant offset that is
    misaligned, or outside an array of known size, is refused while building.
    """

    # The register `_base` is known to be a multiple of `_multiple`. `_extent`, if known, is the range of offsets from
    # it that lie in its array. `_demands` are those of the kernel argument that the pointer comes from.
    __slots__ = ("_base", "_demands", "_extent", "_multiple", "_offset", "_region", "element", "space")
    __array_ufunc__ = None

    def __init__(
        self,
        element: type[T],
        space: str,
        base: Reg[Any],
        offset: int = 0,
        multiple: int = 1,
        extent: range | None = None,
        demands: Demands | None = None,
    ) -> None:
        if element.kind == "pred":
            raise BuildError("Memory cannot hold a pred; store a u8 made with k.selp.")
        self.element, self.space, self._base, self._offset = element, space, base, offset
        self._multiple, self._extent, self._region = multiple, extent, base._region.emitter.region
        self._demands = demands

    def get(self) -> "Ptr[T]":
        """Return the pointer's current value, which later assignments to a `PtrVar` do not change."""
        return self

    def _now(self) -> "Ptr[T]":
        if self._region.open_in is None:
            self._region.refuse(self._region.emitter)
        return self.get()

    def view(self, element: type[U], offset: Reg[Any] | int = 0) -> "Ptr[U]":
        """Return a pointer to `element` at the address `offset` bytes further on."""
        now = self._now() if type(offset) is int and not offset else self._moved(offset, 1)
        return Ptr(require_type(element), now.space, now._base, now._offset, now._multiple, now._extent, now._demands)

    def sized(self, count: int) -> "Ptr[T]":
        """Return the same pointer, declared to hold `count` elements.

        A constant index outside them is then refused while building, and a smaller array is refused at launch.
        """
        if not isinstance(count, numbers.Integral) or count < 0:
            raise BuildError(f"A size is a constant of 0 or more, not {count!r}.")
        now = self._now()
        size = int(count) * self.element.bits // 8
        now._require_inside(size)
        extent, demands = range(now._offset, now._offset + size), now._demands
        if demands and demands.base is now._base:
            demands.least_bytes = max(demands.least_bytes, extent.stop)
        return Ptr(now.element, now.space, now._base, now._offset, now._multiple, extent, demands)

    @property
    def address(self) -> Reg[Any]:
        """The address as a register: a u32 in shared or tensor memory, and a u64 elsewhere."""
        now = self._now()
        if now._offset not in (integer_range(s64) if now._base.type.bits == 64 else _OFFSETS):
            raise BuildError(f"An offset of {now._offset} bytes is beyond any {self.space} address.")
        return now._base + now._offset

    def __add__(self, index: Reg[Any] | int) -> "Ptr[T]":
        return self._moved(index, self.element.bits // 8)

    __radd__ = __add__

    def __sub__(self, index: Reg[Any] | int) -> "Ptr[T]":
        return self._moved(index, -(self.element.bits // 8))

    def _moved(self, index: object, stride: int) -> "Ptr[T]":
        if type(index) is int or (not isinstance(index, Reg) and isinstance(index, numbers.Integral)):
            now = self._now()
            offset = now._offset + int(index) * stride
            return Ptr(now.element, now.space, now._base, offset, now._multiple, now._extent, now._demands)
        if not isinstance(index, Reg) or not is_integer(index.type):
            raise BuildError(f"A pointer moves by a whole number or an integer register, not by {index!r}.")
        emitter, address = self._region.emitter, self._base.type
        start, name = self._use(emitter), use(emitter, index)
        multiple = min(self._multiple, abs(stride) * emitter.multiples.get(name, 1))
        if stride > 0 and (address.bits, index.type.bits) == (64, 32):
            base = compute(emitter, address, f"mad.wide.{index.type}", name, stride, start)
        else:
            if index.type.bits != address.bits:
                resized = sized(index.type.kind, address.bits)
                name = compute(emitter, resized, f"cvt.{resized}.{index.type}", name)._name
            if stride == 1:  # ptxas does not drop a 64-bit product with 1.
                base = compute(emitter, address, f"add.s{address.bits}", start, name)
            else:
                base = compute(emitter, address, f"mad.lo.s{address.bits}", name, stride, start)
        return Ptr(self.element, self.space, base, self._offset, multiple, None, self._demands)

    def row(self, index: Reg[u32] | int, pitch: Reg[u32] | int) -> "Ptr[T]":
        """Return the pointer `index` times `pitch` bytes further on, in one instruction that cannot overflow."""
        emitter, address = self._region.emitter, self._base.type
        sources = as_operand(emitter, pitch, u32), as_operand(emitter, index, u32), self._use(emitter)
        base = compute(emitter, address, "mad.wide.u32" if address.bits == 64 else "mad.lo.u32", *sources)
        return Ptr(self.element, self.space, base, self._offset, 1, None, self._demands)

    def _use(self, emitter: Emitter) -> str:
        if self._region.open_in is not emitter:
            self._region.refuse(emitter)
        return self._base._name

    def _operand(self, emitter: Emitter, alignment: int, size: int) -> Address:
        """Check an access of `size` bytes, and return its address operand, whose own offset has 32 bits."""
        name, offset = self._use(emitter), self._offset
        if offset % alignment and (known := min(alignment, self._multiple)) and offset % known:
            raise BuildError(
                f"This access must be aligned to {alignment} bytes, but its address is {offset % known} past a "
                f"multiple of {known}.\nUse an offset that is a multiple of {alignment} bytes, or a narrower access."
            )
        if self._extent is not None:
            self._require_inside(size)
        if self._demands and alignment > self._demands.alignment:
            self._demands.alignment = alignment
        return Address(name, offset) if offset in _OFFSETS else Address(self.address._name)

    def _require_inside(self, size: int) -> None:
        extent, width = self._extent, self.element.bits // 8
        if extent is not None and not extent.start <= self._offset <= extent.stop - size:
            first = self._offset - extent.start
            last = (len(extent) - size) // width
            way_out = f"start at an index from 0 to {last}, or make it larger" if last >= 0 else "make it larger"
            raise BuildError(
                f"This reaches bytes {first} to {first + size - 1} of {self.space} memory that has {len(extent)} "
                f"({len(extent) // width} of {self.element}); {way_out}."
            )

    def __getitem__(self, *_: object) -> NoReturn:
        raise BuildError("Memory is read with k.ld(ptr + i) and written with k.st(ptr + i, value).")

    __setitem__ = __getitem__

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.element}]({self.space}, {self._base._name}+{self._offset})"


class PtrVar(Ptr[T]):
    """A pointer variable from `k.var(pointer)`, which is assigned to with `set`, `+=` or `-=`."""

    __slots__ = ()
    _base: Var[Any]

    def get(self) -> Ptr[T]:
        return Ptr(self.element, self.space, self._base.get(), demands=self._demands)

    def set(self, pointer: Ptr[T]) -> None:
        """Assign a pointer of the same element type and state space."""
        self._base.set(require_pointer(pointer, self.space, self.element).address)

    def __iadd__(self, index: Reg[Any] | int) -> Self:
        self.set(Ptr(self.element, self.space, self._base) + index)
        return self

    def __isub__(self, index: Reg[Any] | int) -> Self:
        self.set(Ptr(self.element, self.space, self._base) - index)
        return self


class TensorMap(Ptr[b8]):
    """The annotation of a kernel argument that is a tensor map, passed by value. In the kernel it points to the map."""

    __slots__ = ("_description",)

    def __init__(self, address: Reg[Any]) -> None:
        super().__init__(b8, "generic", address)
        self._description: MapDescription | None = None


class Struct(Ptr[b8]):
    """The annotation of a kernel argument that is a struct passed by value: `Annotated[Struct, size, alignment]`.

    A launch passes its `bytes`. In the kernel it is a read-only pointer, so `k.ld(s.view(f32, 8))` reads a member.
    """

    __slots__ = ()


def require_pointer(pointer: object, space: str | None = None, element: Type | None = None) -> Ptr[Any]:
    if not isinstance(pointer, Ptr):
        raise BuildError(f"Expected a pointer, not {pointer!r}; one comes from a Ptr argument or from k.shared.")
    if space not in (None, pointer.space):
        raise BuildError(f"Expected a pointer to {space} memory, not to {pointer.space} memory.")
    if element not in (None, pointer.element):
        raise BuildError(f"Expected a Ptr[{element}], not a Ptr[{pointer.element}]; use ptr.view({element}).")
    return pointer
