"""Control flow on the device, as `with` blocks."""

import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ptxgen.builder.base import Base
from ptxgen.builder.emitter import Emitter
from ptxgen.builder.values import Reg, as_operand, compute, type_of
from ptxgen.errors import BuildError
from ptxgen.ir.nodes import Comment, Label
from ptxgen.ir.scope import Symbol
from ptxgen.isa.types import Type, is_integer, pred, s32, sized, u32

Bound = Reg[Any] | int


class Control(Base):
    def __init__(self, emitter: Emitter) -> None:
        super().__init__(emitter)
        self._loop_ends: list[str] = []
        self._last_if_end: Label | None = None

    def _jump(self, label: str, when: Reg[pred] | None = None, *, negate: bool = False) -> None:
        self._emitter.emit("bra", Symbol(label, "label"), when=when, negate=negate)

    def _place(self, name: str) -> Label:
        self._emitter.statements.append(label := Label(name))
        return label

    @contextmanager
    def if_(self, condition: Reg[pred]) -> Iterator[None]:
        """Run the block in the threads where `condition` holds."""
        end = self._emitter.numbered("$if") + "_end"
        self._jump(end, _condition(condition), negate=True)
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
    def loop(self) -> Iterator[None]:
        """Repeat the block until `break_`."""
        top = self._emitter.numbered("$loop")
        with self._loop_body(top):
            yield
        self._jump(top)
        self._place(f"{top}_end")

    @contextmanager
    def for_(self, start: Bound, stop: Bound | None = None, step: Bound = 1) -> Iterator[Reg[Any]]:
        """Repeat the block for each value of `range(start, stop, step)`. A register as `step` must be positive.

        The index has the type of the bounds that are registers; if none is, u32, or s32 for a negative bound.
        """
        if stop is None:
            start, stop = 0, start
        type_ = _index_type(start, stop, step)
        stop, step = (bound.get() if isinstance(bound, Reg) else bound for bound in (stop, step))
        descending = not isinstance(step, Reg) and step < 0
        stride = -step if descending else step
        top = self._emitter.numbered("$loop")
        index = self.var(type_, start, name="i")
        self._jump(f"{top}_end", index <= stop if descending else index >= stop)
        with self._loop_body(top):
            yield index.get()
        # The distance left is tested before stepping, since a step past the end could wrap around.
        left = index - stop if descending else stop - index
        unsigned = sized("unsigned", type_.bits)
        more = compute(self._emitter, pred, f"setp.gt.{unsigned}", left, as_operand(stride, type_))
        index.set(index - stride if descending else index + stride)
        self._jump(top, more)
        self._place(f"{top}_end")

    @contextmanager
    def _loop_body(self, top: str) -> Iterator[None]:
        self._place(top)
        self._loop_ends.append(f"{top}_end")
        with self._emitter.nested():
            yield
        self._loop_ends.pop()

    def break_(self, *, when: Reg[pred] | None = None) -> None:
        """Leave the innermost `loop` or `for_`."""
        if not self._loop_ends:
            raise BuildError("k.break_ must be inside `with k.loop()` or `with k.for_(...)`; k.ret ends the thread.")
        self._jump(self._loop_ends[-1], when)

    def ret(self, *, when: Reg[pred] | None = None) -> None:
        """End the thread."""
        self._emitter.emit("ret", when=when)

    def bar_sync(self, barrier: int = 0) -> None:
        """Wait for every thread of the block."""
        self._emitter.emit("bar.sync", as_operand(barrier, u32))


def _condition(condition: Reg[pred]) -> Reg[pred]:
    if not isinstance(condition, Reg) or condition.type is not pred:
        raise BuildError(f"k.if_ takes a comparison such as x != 0, not {condition!r}; Python's `if` tests constants.")
    return condition


def _index_type(*bounds: Bound) -> Type:
    if not all(is_integer(b.type) if isinstance(b, Reg) else isinstance(b, numbers.Integral) for b in bounds):
        raise BuildError(f"k.for_ counts in whole numbers or integer registers, not {bounds}.")
    start, stop, step = bounds
    if not isinstance(step, Reg) and step == 0:
        raise BuildError("The step of k.for_ cannot be 0; k.loop() repeats without counting.")
    if any(isinstance(bound, Reg) for bound in bounds):
        return type_of(*bounds)
    return s32 if min(start, stop) < 0 else u32
