"""The lines of one function's body."""

import bisect
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from attrs import evolve

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Var
from ptxgen.errors import BuildError, UnsupportedError
from ptxgen.ir import nodes
from ptxgen.ir.program import Program
from ptxgen.isa.operands import Value, Values
from ptxgen.isa.types import bf16, bf16x2, f16, f16x2, raw
from ptxgen.lift import flow
from ptxgen.lift.calls import Calls
from ptxgen.lift.expressions import ATOM, Bits, Expression, Operand, constant, item, listed, method
from ptxgen.lift.operations import Flattener, Names, Operation
from ptxgen.lift.structure import If, Jump, Region, Statement, depth, structure
from ptxgen.lift.values import Web, find_webs, is_constant, place

_DEEPEST = 18
"""Python compiles 20 nested `with` blocks, and a guarded instruction may add one."""
_LONGEST_INLINED = 56
_PURE = frozenset(
    "mov pack unpack cvt cvta add sub mul mad fma div rem neg abs min max and or xor not shl shr shf setp selp bfe bfi "
    "prmt lop3 popc clz brev rcp sqrt rsqrt ex2 lg2 sin cos tanh copysign".split()
)
_CHANGING = re.compile(r"%(clock|globaltimer|pm\d|smid|warpid)")
_UPDATES = frozenset("+ - * / // % << >> & | ^".split())


class Line(NamedTuple):
    depth: int
    text: str
    defines: str = ""
    """The name that it binds, if the line can go where nothing uses that name."""


def _is_pure(op: Operation) -> bool:
    carries = op.variant and "cc" in op.variant.spelling.split(".")
    return op.name.partition(".")[0] in _PURE and not carries and not any(map(_CHANGING.match, op.read))


class Body:
    """Analyses a function when it is made. `write` then gives its lines, once `known` holds its inputs."""

    def __init__(self, program: Program, function: nodes.Function, symbols: dict[int, str], names: Names) -> None:
        self._program, self._names = program, names
        flat = Flattener(program, function, symbols, names)
        entry, last = flow.split(flat.operations)
        returns_at = None if function.results else last
        flow.make_reducible(entry, flat.register)
        try:
            is_too_deep = depth(structure(flow.in_order(entry), returns_at)) > _DEEPEST
        except RecursionError:
            is_too_deep = True
        if is_too_deep:
            flow.flatten(entry, flat.register)
        blocks = flow.in_order(entry)
        self._statements = structure(blocks, returns_at)
        self.webs = find_webs(blocks, flat.types, names)
        self._points = place(self._statements, entry, self.webs)
        self.inputs = [self.webs[name] for name in flat.operations[0].written]
        self.outputs = [self.webs[name] for name in flat.operations[-1].read] if last in blocks else []
        self.known: dict[str, Operand] = {}
        """What each name of a value or a variable in memory stands for."""
        self._block_of = {op: b for b in blocks for op in (*b.operations, *(op for op, _ in b.branches))}
        ordering = (op for op in self._block_of if not _is_pure(op) and op.name not in ("ld", "st", "bra"))
        self._fences = sorted(self._points[op] for op in ordering if op in self._points)
        self._depends: dict[str, set[Web]] = {}
        self._due: dict[int, list[list[Web]]] = defaultdict(list)
        self._zeroed: set[Web] = set()
        """The variables that are sure to hold the zero that they were made with."""
        self._lines: list[Line] = []
        self._open: list[tuple[Region, int]] = []
        self._labels: dict[Region, str] = {}
        self._depth = 0

    def write(self, builder: Builder, call: Callable[[Calls, Operation], Expression]) -> list[Line]:
        """Return the lines. `call` gives the expression for a call of a function."""
        self._calls, self._call = Calls(builder, self.webs, self.known.__getitem__), call
        self._plan_variables()
        self._sequence(self._statements)
        return self._lines

    def _add(self, text: str, defines: str = "") -> None:
        self._lines.append(Line(self._depth, text, defines))

    def _nested(self, opening: str, body: Sequence[Statement]) -> None:
        self._add(f"with k.{opening}:")
        self._depth += 1
        self._sequence(body)
        self._depth -= 1

    def _plan_variables(self) -> None:
        """Note where each variable is made. Those that one instruction writes as a vector are made together."""
        alone = {web: None for web in self.webs.values() if web.is_variable}
        for op in self._points:
            if (
                isinstance(op, Operation)
                and op.variant
                and isinstance(next(iter(op.variant.results.values()), 0), Values)
            ):
                group = [self.webs[name] for name in op.written]
                is_alike = len({(web.type, web.scope) for web in group}) == 1 and len(set(group)) == len(group)
                if is_alike and all(web in alone for web in group):
                    self._due[min(web.declared_at for web in group)].append(group)
                    for web in group:
                        del alone[web]
        for web in alone:
            self._due[web.declared_at].append([web])

    def _declare(self, point: int, keep: Web | None = None) -> bool:
        """Make the variables that are due at a point, except `keep`. Return whether that one was due alone."""
        groups = self._due.pop(point, [])
        for group in groups:
            first = group[0]
            zero = (
                constant(0.0) if first.type in (f16, bf16, f16x2, bf16x2) else self._calls.number(Bits(0), first.type)
            )
            if len(group) > 1:
                made = self._calls.call("vars", constant(first.type), constant(len(group)), zero)
                self._bind_all(group, made)
            elif first is not keep:
                self._bind(first, self._calls.call("var", constant(first.type), zero))
            self._zeroed.update(web for web in group if web is not keep or len(group) > 1)
        return [keep] in groups

    def _bind(self, web: Web, value: Expression, *, is_optional: bool = False) -> None:
        self._add(f"{web.name} = {value.text}", web.name * is_optional)
        self.known[web.name] = Expression(web.name, value.value)

    def _bind_all(self, webs: Sequence[Web], values: Expression) -> None:
        self._add(f"{webs[0].name} = {values.text}")
        group = Expression(webs[0].name, values.value)
        self.known |= {web.name: item(group, index) for index, web in enumerate(webs)}

    def _sequence(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, flow.Block):
                for op in statement.operations:
                    self._checked(op)
                continue
            self._declare(self._points[statement])
            if isinstance(statement, Jump):
                self._jump(statement)
            elif isinstance(statement, If):
                self._if(statement)
            else:
                if statement.header:
                    self._zeroed.clear()
                self._open.append((statement, len(self._lines)))
                self._nested("loop()", statement.body)
                _, at = self._open.pop()
                self._lines[at] = Line(self._depth, f"with k.{self._opening(statement)}:")

    def _opening(self, region: Region) -> str:
        """Return the call that opens a loop or a block, once its body has shown whether it needs a label."""
        label = self._labels.get(region)
        if not region.header:
            return f'block("{label}")'
        is_rolled = any(op.name == "nounroll" for op in region.header.operations)
        return f"loop({', '.join([f'label={constant(label).text}'] * bool(label) + ['unroll=False'] * is_rolled)})"

    def _if(self, statement: If) -> None:
        assert statement.branch.guard
        self._nested(
            f"if_({self._calls.condition(statement.branch.guard, negated=statement.negated).text})", statement.body
        )
        if statement.otherwise:
            self._nested("else_()", statement.otherwise)

    def _jump(self, jump: Jump) -> None:
        guard, goal = jump.branch and jump.branch.guard, jump.goal
        arguments = [f"when={self._calls.condition(guard, negated=jump.negated).text}"] if guard else []
        call = "ret"
        if goal:
            regions = [region for region, _ in reversed(self._open)]
            target = next(region for region in regions if region.catches(goal))
            call = "break_" if goal in target.ends else "continue_"
            if target is not next((region for region in regions if region.header), None):
                label = f"{'outer' if target.header else 'done'}{len(self._labels) or ''}"
                arguments.insert(0, f'"{self._labels.setdefault(target, label)}"')
        self._add(f"k.{call}({', '.join(arguments)})")

    def _checked(self, op: Operation) -> None:
        try:
            self._operation(op)
        except BuildError as error:
            where = self._program.quote(op.origin) if op.origin else ""
            start = "" if isinstance(error, UnsupportedError) else "The builder cannot write this: "
            raise UnsupportedError(start + error.message, error.where or where) from None

    def _operation(self, op: Operation) -> None:
        results, calls = [self.webs[name] for name in op.written], self._calls
        starts_here = len(results) == 1 and not op.guard and results[0].name not in op.read
        is_first = self._declare(self._points[op], results[0] if starts_here else None)
        if op.name in ("input", "nounroll"):
            return
        if op.name == "output":
            values = [
                calls.register(calls.operand(x, web.type), web.type).text
                for x, web in zip(op.sources, self.outputs, strict=True)
            ]
            self._add(f"return ({', '.join(values)})" if values[1:] else f"return {values[0]}")
            return
        value = None if op.guard and not results else calls.value(op)
        when = {"when": calls.condition(op.guard)} if op.guard else {}
        if value is None and not is_first and (not results or results[0].is_variable):
            if results and not op.accumulates:
                variables = [calls.register(self.known[web.name], web.type) for web in results]
                when["out"] = listed(variables) if len(results) > 1 else variables[0]
            if call := calls.instruction(op, **when):
                self._zeroed.difference_update(results)
                self._add(call.text)
                return
        if op.guard:
            self._add(f"with k.if_({when['when'].text}):")
            self._depth += 1
        if value is None:
            value = self._call(calls, op) if op.name == "call" else calls.instruction(op) or calls.raw(op)
        self._assign(op, results, value, is_first=is_first)
        self._depth -= bool(op.guard)

    def _assign(self, op: Operation, results: Sequence[Web], value: Operand, *, is_first: bool) -> None:
        if len(results) == 1:
            if isinstance(value, Expression) and isinstance(value.value, tuple):
                value = item(value, 0)
            self._store(op, results[0], self._fitted(op, results[0], value), is_first=is_first)
            return
        assert isinstance(value, Expression)
        is_plain = all(
            not web.is_variable and web.type.bits == x.type.bits
            for web, x in zip(results, value.value or (), strict=False)
        )
        if not results:
            self._add(value.text)
        elif is_plain and len(results) > 2:
            self._bind_all(results, value)
        elif is_plain:
            self._add(f"{', '.join(web.name if web.reads else '_' for web in results)} = {value.text}")
            self.known |= {web.name: Expression(web.name, x) for web, x in zip(results, value.value, strict=True)}
        else:
            group = Expression(self._names.new("parts"), value.value)
            self._add(f"{group.text} = {value.text}")
            for index, web in enumerate(results):
                self._store(op, web, self._fitted(op, web, item(group, index)), is_first=False)

    def _fitted(self, op: Operation, web: Web, value: Operand) -> Operand:
        """Return a result as wide as the register that takes it."""
        if isinstance(value, Bits) or not value.is_register or value.value.type.bits == web.type.bits:
            return value
        slot = next(iter(op.variant.results.values())) if op.variant else None
        slot = slot.items[0] if isinstance(slot, Values) else slot
        return self._calls.widened(value, slot.type if isinstance(slot, Value) else raw(value.value.type), web.type)

    def _store(self, op: Operation, web: Web, value: Operand, *, is_first: bool) -> None:
        if web.is_variable:
            self._set(op, web, value, is_first=is_first)
            return
        if isinstance(value, Bits) or is_constant(op, self.webs):
            self.known[web.name] = value
            return
        depends = {self.webs[n] for n in op.read if n in self.webs and self.webs[n].is_variable}
        depends = depends.union(*(self._depends.get(name, ()) for name in op.read))
        is_name = re.fullmatch(r"\w+(\[\d+\])?", value.text) and not depends
        if is_name or (len(value.text) <= _LONGEST_INLINED and self._can_wait(op, web, depends)):
            self.known[web.name], self._depends[web.name] = value, depends
        elif not web.reads and not _is_pure(op):
            self._add(value.text)
        else:
            self._bind(web, method(value, "get") if isinstance(value.value, Var) else value, is_optional=_is_pure(op))
            if value.scaled and not depends and re.fullmatch(r"\w+(\.view\(\w+\))?", value.scaled[0].text):
                self.known[web.name] = evolve(value, text=web.name, looseness=ATOM, parts=None, negates=None)

    def _can_wait(self, op: Operation, web: Web, depends: set[Web]) -> bool:
        """Whether a result can be computed where its only reader stands."""
        if len(web.reads) != 1 or not _is_pure(op) or len(op.written) > 1:
            return False
        reader = web.reads[0]
        start, end = self._points[op], self._points[reader]
        if self._block_of[reader] is not self._block_of[op] or reader.accumulates:
            return False
        if bisect.bisect_right(self._fences, start) != bisect.bisect_left(self._fences, end):
            return False
        return not any(start < self._points[write] < end for variable in depends for write in variable.writes)

    def _set(self, op: Operation, web: Web, value: Operand, *, is_first: bool) -> None:
        calls = self._calls
        source = calls.number(value, web.type)
        if is_first:
            self._bind(web, calls.call("var", *[constant(web.type)] * (not source.is_register), source))
            return
        if web in self._zeroed and value == Bits(0):
            return
        self._zeroed.discard(web)
        variable = self.known[web.name]
        assert isinstance(variable, Expression)
        if source.parts and source.parts[0].text == variable.text and source.parts[1] in _UPDATES:
            self._add(f"{variable.text} {source.parts[1]}= {source.parts[2].text}")
        elif source.text != variable.text:
            self._add(method(variable, "set", source).text)


def without_unused(lines: Sequence[Line]) -> list[Line]:
    """Return the lines without the definitions that nothing reads, and with `pass` in each block that is empty."""
    kept: list[Line] = []
    used: set[str] = set()
    for line in reversed(lines):
        if not line.defines or line.defines in used:
            if line.text.endswith(":") and (not kept or kept[-1].depth <= line.depth):
                kept.append(Line(line.depth + 1, "pass"))
            kept.append(line)
            used.update(re.findall(r"\w+", line.text))
    return kept[::-1]
