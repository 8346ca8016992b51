"""Control flow on the device, as `with` blocks."""

import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from attrs import define

from ptxgen.builder.base import Base
from ptxgen.builder.emitter import Emitter
from ptxgen.builder.rebinding import Bindings
from ptxgen.builder.values import Reg, as_guard, as_operand, compute, type_of
from ptxgen.errors import BuildError, nearest
from ptxgen.ir.nodes import Comment, Directive, Label
from ptxgen.isa.types import Type, is_integer, pred, s32, sized, u32

Bound = Reg[Any] | int


@define
class _Exit:
    """An open loop or block, and the stem of its labels."""

    name: str | None
    label: str
    is_loop: bool
    continued: bool = False


class Control(Base):
    def __init__(self, emitter: Emitter) -> None:
        super().__init__(emitter)
        self._exits: list[_Exit] = []
        self._last_if_end: Label | None = None
        self._returns_early = False

    def _jump(self, label: str, when: object = None, *, negate: bool = False) -> None:
        self._emitter.emit("bra", label, guard=as_guard(self._emitter, when, negate=negate))

    def _place(self, name: str) -> Label:
        self._emitter.append(label := Label(name))
        return label

    @contextmanager
    def if_(self, condition: Reg[pred]) -> Iterator[None]:
        """Run the block in the threads where `condition` holds."""
        end = self._emitter.unit.numbered("$if") + "_end"
        self._jump(end, False if condition is None else condition, negate=True)
        with self._emitter.nested():
            yield
        self._last_if_end = self._place(end)

    @contextmanager
    def else_(self) -> Iterator[None]:
        """Run the block in the threads that skipped the `if_` just before it."""
        statements = self._emitter.statements
        position = next((i for i in reversed(range(len(statements))) if not isinstance(statements[i], Comment)), None)
        if position is None or self._last_if_end is None or statements[position] is not self._last_if_end:
            raise BuildError("`with k.else_()` must come directly after a `with k.if_(...)` block.")
        end = self._last_if_end.name.replace("if", "else")
        self._jump(end)
        statements.insert(position, statements.pop())  # The jump belongs at the end of the `if_` block.
        with self._emitter.nested():
            yield
        self._place(end)

    @contextmanager
    def block(self, label: str) -> Iterator[None]:
        """Open a block that `k.break_(label)` leaves, which is how to jump forward."""
        stem = self._emitter.unit.numbered("$block")
        with self._breakable(_Exit(label, stem, is_loop=False)):
            yield
        self._place(f"{stem}_end")

    @contextmanager
    def loop(self, *, label: str | None = None, unroll: bool = True) -> Iterator[None]:
        """Repeat the block until `k.break_` leaves it. A `label` lets an inner loop name this one.

        With `unroll=False`, ptxas is told not to unroll it.
        """
        top = self._emitter.unit.numbered("$loop")
        with self._loop_body(top, label, unroll):
            yield
        self._jump(top)
        self._place(f"{top}_end")

    @contextmanager
    def for_(
        self, start: Bound, stop: Bound | None = None, step: Bound = 1, *, label: str | None = None, unroll: bool = True
    ) -> Iterator[Reg[Any]]:
        """Repeat the block for each value of `range(start, stop, step)`.

        The index has the type of the bounds that are registers; if none is, u32, or s32 for a negative bound.
        A register as `step` must not be zero. `label` and `unroll` are as for `loop`.
        """
        if stop is None:
            start, stop = 0, start
        emitter, type_ = self._emitter, _index_type(start, stop, step)
        stop, step = (bound.get() if isinstance(bound, Reg) else bound for bound in (stop, step))
        top = emitter.unit.numbered("$loop")
        index = self.var(type_, start, name="i")
        down = step < 0 if not isinstance(step, Reg) or type_.kind == "signed" else False
        if isinstance(down, Reg):
            self._jump(f"{top}_end", (down & (index <= stop)) | (~down & (index >= stop)))
        else:
            self._jump(f"{top}_end", index <= stop if down else index >= stop)
        with self._loop_body(top, label, unroll):
            yield index.get()
        # The distance left is tested before stepping, since a step past the end could wrap around.
        if isinstance(down, Reg):
            sources = [as_operand(emitter, value, type_) for value in (index - stop, stop - index)]
            left = compute(emitter, type_, f"selp.{type_}", *sources, down._name)
        else:
            left = index - stop if down else stop - index
        stride = abs(step)
        unsigned = sized("unsigned", type_.bits)
        more = left.view(unsigned) > (stride.view(unsigned) if isinstance(stride, Reg) else stride)
        index.set(index + step)
        self._jump(top, more)
        self._place(f"{top}_end")

    @contextmanager
    def _breakable(self, exit_: _Exit) -> Iterator[None]:
        self._exits.append(exit_)
        try:
            with self._emitter.nested():
                yield
        finally:
            self._exits.pop()

    @contextmanager
    def _loop_body(self, top: str, label: str | None, unroll: bool) -> Iterator[None]:
        self._place(top)
        if not unroll:
            self._emitter.append(Directive('.pragma "nounroll";'))
        statements, loop, bindings = self._emitter.statements, _Exit(label, top, is_loop=True), Bindings()
        start = len(statements)
        with self._breakable(loop):
            yield
        bindings.check(statements, start)
        if loop.continued:
            self._place(f"{top}_next")

    def _enclosing(self, call: str, label: str | None, candidates: list[_Exit]) -> _Exit:
        for exit_ in reversed(candidates):
            if exit_.name == label if label is not None else exit_.is_loop:
                return exit_
        if label is None:
            raise BuildError(f"k.{call} must be inside `with k.loop()` or `with k.for_(...)`; k.ret ends the thread.")
        if not isinstance(label, str):
            raise BuildError(f"k.{call} takes a label; give a condition as when=.")
        labels = [exit_.name for exit_ in candidates if exit_.name]
        guess = nearest(label, labels)
        way_out = f"Did you mean {guess!r}?" if guess else f"Give a loop label={label!r}, or use `with k.block(...)`."
        raise BuildError(f"Nothing around this k.{call} has the label {label!r}. {way_out}")

    def break_(self, label: str | None = None, *, when: Reg[pred] | None = None) -> None:
        """Leave the innermost loop, or the loop or block with that label."""
        self._jump(f"{self._enclosing('break_', label, self._exits).label}_end", when)

    def continue_(self, label: str | None = None, *, when: Reg[pred] | None = None) -> None:
        """Go on to the next iteration of the innermost loop, or of the loop with that label."""
        loop = self._enclosing("continue_", label, [exit_ for exit_ in self._exits if exit_.is_loop])
        loop.continued = True
        self._jump(f"{loop.label}_next", when)

    def ret(self, *, when: Reg[pred] | None = None) -> None:
        """Leave the kernel, or a device function that returns nothing."""
        self._returns_early = True
        self._emitter.emit("ret", guard=as_guard(self._emitter, when))


def _index_type(*bounds: Bound) -> Type:
    if not all(is_integer(b.type) if isinstance(b, Reg) else isinstance(b, numbers.Integral) for b in bounds):
        raise BuildError(f"k.for_ counts in whole numbers or integer registers, not {bounds}.")
    start, stop, step = bounds
    if not isinstance(step, Reg) and step == 0:
        raise BuildError("The step of k.for_ cannot be 0; k.loop() repeats without counting.")
    if not any(isinstance(bound, Reg) for bound in bounds):
        return s32 if min(start, stop) < 0 else u32
    type_ = type_of(*bounds)
    if type_.kind == "unsigned" and any(not isinstance(bound, Reg) and bound < 0 for bound in (start, stop)):
        raise BuildError(f"A {type_} index cannot reach a negative bound; count with x.view(s{type_.bits}).")
    return type_
