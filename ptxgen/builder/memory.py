"""Variables in memory, and moving pointers between state spaces."""

import numbers
from collections.abc import Iterable
from typing import Any, Literal

from ptxgen.builder.base import Base
from ptxgen.builder.constants import bits_of
from ptxgen.builder.pointers import Ptr, require_pointer
from ptxgen.builder.values import Reg, T, as_operand, compute, require_type
from ptxgen.errors import BuildError, TargetError, unknown
from ptxgen.ir.nodes import Variable, lay_out
from ptxgen.isa.types import Type, pred, u32, u64

Space = Literal["global", "shared", "shared::cluster", "const", "local", "param"]

_DYNAMIC = Variable("shared", "b8", "$dynamic", dims=(None,), align=1024, linkage="extern")
_ADDRESS_TYPES: dict[str, Type] = {
    "global": u64,
    "shared": u32,
    "shared::cluster": u32,
    "const": u64,
    "local": u64,
    "param": u64,
    "generic": u64,
}
_LIMITS = {"const": 64 << 10, "local": 512 << 10, "global": 1 << 31}


def _address_type(space: str) -> Type:
    if space not in _ADDRESS_TYPES:
        raise BuildError(unknown("state space", space, _ADDRESS_TYPES).message)
    return _ADDRESS_TYPES[space]


def _size(type_: Type, count: object, align: int) -> tuple[int, int]:
    if not isinstance(count, numbers.Integral) or count < 1:
        raise BuildError(f"A variable needs a constant size of 1 or more, not {count!r}.")
    if align not in [1 << bits for bits in range(11)]:
        raise BuildError(f"align must be a power of two up to 1024, not {align!r}.")
    width = require_type(type_).bits // 8
    return int(count) * width, max(align, width)


class Memory(Base):
    def shared(self, type_: type[T], count: int | None, *, align: int = 16, dynamic: bool = False) -> Ptr[T]:
        """Return a pointer to `count` new elements of shared memory.

        `dynamic` arrays are allocated at launch, and may total more than 48 KiB. The last of them may have a `count`
        of None: it then has the rest of the `shared=` bytes that each launch must give.
        """
        is_open = count is None and dynamic
        unit, (size, align), offset = self._emitter.unit, _size(type_, 1 if is_open else count, align), 0
        if dynamic:
            if unit.shared_at_launch:
                raise BuildError("A dynamic array without a size must be the last; give that one a size.")
            size, unit.shared_at_launch = 0 if is_open else size, is_open
            variable, offset = _DYNAMIC, unit.dynamic_shared + -unit.dynamic_shared % align
            unit.dynamic_shared = offset + size
        else:
            variable = Variable("shared", "b8", unit.numbered("$shared"), dims=(size,), align=align)
        if not dynamic or variable not in unit.variables:
            unit.variables.append(variable)
        self._check_shared_size()
        return self._pointer_to(variable, type_, offset, size)

    def _check_shared_size(self) -> None:
        target, unit = self.target, self._emitter.unit
        _, static = lay_out(sorted((v for v in unit.variables if v.space == "shared"), key=lambda v: v is _DYNAMIC))
        if (total := static + unit.dynamic_shared) > target.max_shared:
            raise TargetError(
                f"This makes {total} bytes of shared memory, and a block on {target} has {target.max_shared}; "
                "use smaller tiles or fewer stages."
            )
        if static > target.max_static_shared:
            raise TargetError(
                f"This makes {static} bytes of static shared memory, and {target} allows {target.max_static_shared}; "
                "pass dynamic=True."
            )

    def const(self, type_: type[T], values: Iterable[float], *, align: int = 16) -> Ptr[T]:
        """Return a pointer to a read-only table of `values` in constant memory, which holds 64 KiB in all."""
        if not isinstance(values, Iterable):
            raise BuildError(f"k.const takes the table's values, not {values!r}.")
        return self._variable("const", type_, values, align)

    def global_(self, type_: type[T], values: int | Iterable[float], *, align: int = 16) -> Ptr[T]:
        """Return a pointer to a new array in global memory, which lives as long as the loaded kernel.

        `values` is its initial contents, or a number of zeros.
        """
        return self._variable("global", type_, values, align)

    def local(self, type_: type[T], count: int, *, align: int = 16) -> Ptr[T]:
        """Return a pointer to `count` elements of each thread's own memory, for an array indexed at run time."""
        _size(type_, count, align)
        return self._variable("local", type_, count, align)

    def _variable(self, space: str, type_: type[T], contents: int | Iterable[float], align: int) -> Ptr[T]:
        emitter, width = self._emitter, require_type(type_).bits // 8
        data = None
        if isinstance(contents, Iterable) and not isinstance(contents, Ptr):
            data = b"".join(bits_of(value, type_).to_bytes(width, "little") for value in contents)
        size, align = _size(type_, contents if data is None else len(data) // width, align)
        initializer = data and f"{{{', '.join(map(str, data))}}}"
        name = emitter.unit.numbered(f"${space}")
        variable = Variable(space, "b8", name, dims=(size,), align=align, initializer=initializer or None)
        _, total = lay_out([*(v for v in emitter.unit.variables if v.space == space == "const"), variable])
        if total > _LIMITS[space]:
            raise BuildError(
                f"This makes {total} bytes of {space} memory, and the limit is {_LIMITS[space]}; "
                "pass the data as an argument."
            )
        (emitter.append if space == "local" else emitter.unit.variables.append)(variable)
        return self._pointer_to(variable, type_, 0, size)

    def _pointer_to(self, variable: Variable, type_: type[T], offset: int, size: int) -> Ptr[T]:
        address = _ADDRESS_TYPES[variable.space]
        base = compute(self._emitter, address, f"mov.{address}", variable.name)
        extent = range(offset, offset + size) if size else None
        return Ptr(type_, variable.space, base, offset, variable.alignment, extent)

    def pointer(self, type_: type[T], address: Reg[Any], space: Space | Literal["generic"] = "global") -> Ptr[T]:
        """Return a pointer to `type_` from an address in a register, such as one that was loaded from memory."""
        return Ptr(require_type(type_), space, self.mov(_address_type(space), address))

    def _resized(self, address: Reg[Any], type_: Type) -> Reg[Any]:
        if address.type is type_:
            return address
        source = as_operand(self._emitter, address, address.type)
        return compute(self._emitter, type_, f"cvt.{type_}.{address.type}", source)

    def _wide(self, pointer: Ptr[Any]) -> Any:
        return as_operand(self._emitter, self._resized(pointer.address, u64), u64)

    def cvta(self, pointer: Ptr[T]) -> Ptr[T]:
        """Return a pointer to the same place as a generic address, which can point into any state space."""
        if require_pointer(pointer).space == "generic":
            return pointer.get()
        address = compute(self._emitter, u64, f"cvta.{pointer.space}.u64", self._wide(pointer))
        return Ptr(pointer.element, "generic", address, demands=pointer._demands)

    def cvta_to(self, space: Space, pointer: Ptr[T]) -> Ptr[T]:
        """Return a generic pointer as a pointer into `space`, where it must point."""
        type_, source = _address_type(space), self._wide(require_pointer(pointer, "generic"))
        return Ptr(
            pointer.element, space, self._resized(compute(self._emitter, u64, f"cvta.to.{space}.u64", source), type_)
        )

    def isspacep(self, space: Space, pointer: Ptr[Any]) -> Reg[pred]:
        """Return whether a generic pointer points into that state space."""
        return compute(self._emitter, pred, f"isspacep.{space}", self._wide(require_pointer(pointer, "generic")))

    def _in_cluster(self, pointer: Ptr[Any]) -> Any:
        if require_pointer(pointer).space != "shared::cluster":
            require_pointer(pointer, "shared")
        return as_operand(self._emitter, pointer.address, u32)

    def mapa(self, pointer: Ptr[T], rank: Reg[u32] | int) -> Ptr[T]:
        """Return a pointer to the same place in the shared memory of the cluster's block number `rank`."""
        emitter = self._emitter
        sources = self._in_cluster(pointer), as_operand(emitter, rank, u32)
        return Ptr(pointer.element, "shared::cluster", compute(emitter, u32, "mapa.shared::cluster.u32", *sources))

    def getctarank(self, pointer: Ptr[Any]) -> Reg[u32]:
        """Return the rank in its cluster of the block whose shared memory a pointer points into."""
        return compute(self._emitter, u32, "getctarank.shared::cluster.u32", self._in_cluster(pointer))
