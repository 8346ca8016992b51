"""Shared memory, loads, stores and asynchronous copies."""

from collections.abc import Sequence
from typing import Any, Literal, overload

from ptxgen.builder.base import Base, require_type
from ptxgen.builder.emitter import Operand
from ptxgen.builder.pointers import Ptr, require_pointer
from ptxgen.builder.values import Reg, T, Var, as_operand, compute
from ptxgen.errors import BuildError, TargetError
from ptxgen.ir.nodes import Variable, lay_out
from ptxgen.ir.scope import Symbol
from ptxgen.isa.types import Type, plain, pred, raw, u32

_DYNAMIC = Variable("shared", "b8", "$dynamic", dims=(None,), align=1024, linkage="extern")


def _spelling(opcode: str, pointer: Ptr[Any], count: int, nc: bool = False) -> str:
    return f"{opcode}.{pointer.space}{'.nc' * nc}{f'.v{count}' * (count != 1)}.{plain(pointer.element)}"


def _stored(value: object, element: Type) -> Operand:
    """Memory of a bit type takes any value of its width, and any memory takes plain bits."""
    if isinstance(value, Reg) and value.type.bits == element.bits and raw(element) in (element, value.type):
        return value
    return as_operand(value, element)


class MemoryAccess(Base):
    def shared(self, type_: type[T], count: int, *, align: int = 16, dynamic: bool = False) -> Ptr[T]:
        """`count` elements of shared memory. `dynamic` ones are sized at launch, and may total more than 48 KiB."""
        if not isinstance(count, int) or count < 1:
            raise BuildError(f"Shared memory needs a constant size of 1 or more, not {count!r}.")
        if align not in [1 << bits for bits in range(11)]:
            raise BuildError(f"align must be a power of two up to 1024, not {align!r}.")
        emitter, width, offset = self._emitter, require_type(type_).bits // 8, 0
        align = max(align, width)
        if dynamic:
            variable, offset = _DYNAMIC, emitter.dynamic_shared + -emitter.dynamic_shared % align
            emitter.dynamic_shared = offset + count * width
        else:
            variable = Variable("shared", "b8", emitter.numbered("$shared"), dims=(count * width,), align=align)
        if variable not in emitter.shared:
            emitter.shared.append(variable)
        self._check_shared_size()
        return Ptr(type_, "shared", compute(emitter, u32, "mov.u32", Symbol(variable.name, "shared")), offset)

    def _check_shared_size(self) -> None:
        target = self.target
        _, static = lay_out(sorted(self._emitter.shared, key=lambda variable: variable is _DYNAMIC))
        if (total := static + self._emitter.dynamic_shared) > target.max_shared:
            raise TargetError(
                f"This makes {total} bytes of shared memory, and a block on {target} has {target.max_shared}; "
                "use smaller tiles or fewer stages."
            )
        if static > target.max_static_shared:
            raise TargetError(
                f"This makes {static} bytes of static shared memory, and {target} allows {target.max_static_shared}; "
                "pass dynamic=True."
            )

    @overload
    def ld(self, pointer: Ptr[T], *, nc: bool = ...) -> Reg[T]: ...
    @overload
    def ld(
        self, pointer: Ptr[T], *, vec: int, nc: bool = ..., out: Sequence[Var[T]] | None = ...
    ) -> tuple[Reg[T], ...]: ...
    def ld(
        self, pointer: Ptr[T], *, vec: int | None = None, nc: bool = False, out: Sequence[Var[T]] | None = None
    ) -> Reg[T] | tuple[Reg[T], ...]:
        """Load one element, or `vec` of them. `nc` promises that nothing writes them while the kernel runs."""
        count = 1 if vec is None else vec
        if count not in (1, 2, 4):
            raise BuildError(f"vec must be 1, 2 or 4, not {vec!r}; for more, load words: ptr.view(b32).")
        results = self._results(require_pointer(pointer).element, count, out)
        self._emitter.emit(_spelling("ld", pointer, count, nc), _vector(results), pointer._operand())
        return results[0] if vec is None else results

    def st(
        self, pointer: Ptr[Any], value: Reg[Any] | float | Sequence[Reg[Any] | float], *, when: Reg[pred] | None = None
    ) -> None:
        """Store one element, or a list of two or four."""
        element = require_pointer(pointer).element
        values = [_stored(item, element) for item in (value if isinstance(value, Sequence) else [value])]
        self._emitter.emit(_spelling("st", pointer, len(values)), pointer._operand(), _vector(values), when=when)

    def red(
        self, op: Literal["add", "min", "max"], pointer: Ptr[T], value: Reg[T] | int, *, when: Reg[pred] | None = None
    ) -> None:
        """Combine `value` into memory, atomically."""
        element = require_pointer(pointer).element
        spelling = f"red.{pointer.space}.{op}.{element}"
        self._emitter.emit(spelling, pointer._operand(), as_operand(value, element), when=when)

    def cp_async(
        self,
        destination: Ptr[Any],
        source: Ptr[Any],
        size: Literal[4, 8, 16] = 16,
        *,
        cache: Literal["ca", "cg"] = "cg",
        src_size: Reg[u32] | int | None = None,
        ignore_src: Reg[pred] | None = None,
        when: Reg[pred] | None = None,
    ) -> None:
        """Start copying `size` bytes from global to shared memory.

        Only `src_size` bytes are read, or none where `ignore_src` holds; the rest of the destination becomes zeros.
        """
        operands: list[Operand] = [
            require_pointer(destination, "shared")._operand(),
            require_pointer(source, "global")._operand(),
            as_operand(size, u32),
        ]
        if src_size is not None:
            if isinstance(src_size, int) and src_size > size:
                raise BuildError(f"src_size cannot be {src_size} in a copy of {size} bytes.")
            operands.append(as_operand(src_size, u32))
        if ignore_src is not None:
            operands.append(self.mov(pred, ignore_src) if isinstance(ignore_src, int) else as_operand(ignore_src, pred))
        self._emitter.emit(f"cp.async.{cache}.shared.global", *operands, when=when)

    def cp_async_commit_group(self) -> None:
        self._emitter.emit("cp.async.commit_group")

    def cp_async_wait_group(self, pending: int) -> None:
        """Wait until at most the latest `pending` groups of this thread are still in flight."""
        self._emitter.emit("cp.async.wait_group", as_operand(pending, u32))


def _vector(items: Sequence[Operand]) -> Operand:
    return items[0] if len(items) == 1 else items
