"""Splitting registers into values, and deciding the type of each and whether it must be a variable.

A value is a set of writes to one register together with the reads that they reach. One with a single write, whose reads
all lie in that write's `with` block, is a plain Python name. Any other is a `k.var`.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from attrs import define, field

from ptxgen.ir import nodes
from ptxgen.ir.match import elements, unwrap
from ptxgen.isa.operands import Either, Value, Values
from ptxgen.isa.types import Type, bf16, bf16x2, f16, f16x2, f32, f64, is_integer, raw, sized
from ptxgen.lift.flow import Block
from ptxgen.lift.operations import Names, Operation, renamed
from ptxgen.lift.structure import Compound, If, Jump, Region, Statement

_FLOATS = (f16, bf16, f16x2, bf16x2, f32, f64)
_SIGNLESS = frozenset("add sub mul.lo mad.lo neg ld st mov selp".split())


@define(eq=False, repr=False)
class Scope:
    """The body of a function or of a `with` block. `opened_at` is the point where that block's statement stands."""

    parent: "Scope | None" = None
    opened_at: int = 0
    header: Block | None = None

    def outward(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


@define(eq=False, repr=False)
class Web:
    """A value. `writes` and `reads` hold the operations, in the order in which the Python has them."""

    name: str
    type: Type
    writes: list[Operation] = field(factory=list)
    reads: list[Operation] = field(factory=list)
    live_at: set[Block] = field(factory=set)
    is_variable: bool = False
    declared_at: int = 0
    """For a variable, the point before which it is made."""
    scope: Scope | None = None


class _Sets(dict[Hashable, Hashable]):
    """Disjoint sets, as a map from each member toward the one that stands for its set."""

    def root(self, member: Hashable) -> Hashable:
        while (parent := self.get(member, member)) != member:
            self[member] = member = self.get(parent, parent)
        return member

    def join(self, first: Hashable, second: Hashable) -> None:
        self[self.root(first)] = self.root(second)


def _steps(block: Block) -> list[Operation]:
    return [*block.operations, *(op for op, _ in block.branches)]


def _live_registers(blocks: Sequence[Block], registers: Mapping[str, Type]) -> dict[Block, set[str]]:
    """Return the registers that hold a value, as each block starts, that may still be read."""
    live: dict[Block, set[str]] = {block: set() for block in blocks}
    written: dict[Block, set[str]] = {block: set() for block in blocks}
    for block in blocks:
        for op in _steps(block):
            live[block].update(name for name in op.read if name in registers and name not in written[block])
            written[block].update(op.written)
    total = -1
    while total < (total := sum(map(len, live.values()))):
        for block in reversed(blocks):
            for successor in block.successors:
                live[block] |= live[successor] - written[block]
    return live


def find_webs(blocks: Sequence[Block], registers: Mapping[str, Type], names: Names) -> dict[str, Web]:
    """Return the values by name, and rewrite the operations to use those names."""
    live, sets = _live_registers(blocks, registers), _Sets()
    sources: dict[Operation, dict[str, Hashable]] = {}
    for block in blocks:
        latest: dict[str, Hashable] = {name: (block, name) for name in live[block]}
        for op in _steps(block):
            sources[op] = {name: latest[name] for name in op.read if name in registers}
            for name in op.written:
                if op.guard or op.accumulates:
                    sets.join((op, name), latest[name])
                latest[name] = op, name
        for successor in block.successors:
            for name in live[successor]:
                sets.join(latest[name], (successor, name))

    webs: dict[Hashable, Web] = {}
    unused = set(registers)

    def name_of(register: str, member: Hashable) -> str:
        if (root := sets.root(member)) not in webs:
            webs[root] = Web(register if register in unused else names.new(register), registers[register])
            unused.discard(register)
        return webs[root].name

    def rename(op: Operation) -> None:
        def source(name: str) -> str:
            return name_of(name, sources[op][name]) if name in registers else name

        guard = op.guard and renamed(op.guard, source)
        assert isinstance(guard, str | nodes.Not | None)
        op.guard, op.sources = guard, tuple(renamed(x, source) for x in op.sources)
        op.results = tuple(renamed(x, lambda n: name_of(n, (op, n)) if n in registers else n) for x in op.results)

    for op in sources:
        rename(op)
    for block in blocks:
        for name in live[block]:
            webs[sets.root((block, name))].live_at.add(block)
    found = {web.name: web for web in webs.values()}
    _choose_types(list(sources), found)
    return found


def _typed_operands(op: Operation) -> Iterator[tuple[nodes.Operand, Type]]:
    if op.name == "mov":
        yield op.results[0], op.type
    slots = op.variant.slots.values() if op.variant else ()
    for slot, operand in zip(slots, (*op.results, *op.sources), strict=False):
        if isinstance(slot, Value):
            yield unwrap(operand), slot.type
        elif isinstance(slot, Values | Either):
            yield from ((x, part.type) for part, x in elements(Values(slot.items), operand))


def _choose_types(operations: Sequence[Operation], webs: Mapping[str, Web]) -> None:
    """Give each value the type that most instructions want of it or of its copies, so that few need a view."""
    copies, forced = _Sets(), dict[str, Type]()
    writes = Counter(name for op in operations for name in op.written)
    constants = {op.written[0] for op in operations if is_constant(op, webs) and writes[op.written[0]] == 1}
    for op in operations:
        if op.name in ("mov", "selp", "shfl"):
            result, *_ = op.written
            for source in op.sources[: 1 + (op.name == "selp")]:
                is_copied = isinstance(source, str) and source in webs and source not in constants
                if is_copied and webs[str(source)].type.bits == webs[result].type.bits:
                    copies.join(source, result)
    votes: dict[Hashable, Counter[Type]] = defaultdict(Counter)
    for op in operations:
        is_signless = op.name in _SIGNLESS or (op.variant and op.variant.qualifiers[:1] in (("eq",), ("ne",)))
        for name, type_ in _typed_operands(op):
            if isinstance(name, str) and name in webs and webs[name].type.bits == type_.bits:
                if op.accumulates and name in op.results[0].items:  # type: ignore[union-attr]
                    forced[name] = type_
                if is_integer(type_) and is_signless:
                    votes[copies.root(name)][sized("unsigned", type_.bits)] += 1
                elif is_integer(type_) or type_ in _FLOATS:
                    votes[copies.root(name)][type_] += 100
    for name, web in webs.items():
        plain = sized("unsigned", web.type.bits) if 8 <= web.type.bits <= 64 else raw(web.type)
        counted = votes[copies.root(name)].most_common(1)
        web.type = forced.get(name) or (counted[0][0] if counted else web.type if web.type in _FLOATS else plain)


def place(statements: Sequence[Statement], entry: Block, webs: Mapping[str, Web]) -> dict[object, int]:
    """Decide which values are variables, and where each is made. Return the point of each operation and statement."""
    points: dict[object, int] = {}
    scopes: dict[Operation, Scope] = {}

    def visit(body: Sequence[Statement], scope: Scope) -> None:
        for statement in body:
            points[statement] = len(points)
            branch = statement.branch if isinstance(statement, Jump | If) else None
            for op in statement.operations if isinstance(statement, Block) else [branch] if branch else []:
                points[op], scopes[op] = points[statement] if branch else len(points), scope
                for name in op.read:
                    if name in webs:
                        webs[name].reads.append(op)
                for name in op.written:
                    webs[name].writes.append(op)
            for inner in statement.bodies if isinstance(statement, Compound) else ():
                header = statement.header if isinstance(statement, Region) else None
                visit(inner, Scope(scope, points[statement], header))

    visit(statements, Scope())
    for web in webs.values():
        if not (accesses := [*web.writes, *web.reads]):
            continue
        first = min(accesses, key=points.__getitem__)
        around = list(scopes[first].outward())
        level = max(
            next(around.index(s) for s in scope.outward() if s in around) for scope in {scopes[op] for op in accesses}
        )
        carried = [i + 1 for i, scope in enumerate(around) if i >= level and scope.header in web.live_at]
        level = max([level, *carried])
        web.scope, web.declared_at = around[level], around[level - 1].opened_at if level else points[first]
        is_written_once = len(web.writes) == 1 and entry not in web.live_at and not web.writes[0].guard
        web.is_variable = not is_written_once or (level > 0 and not is_constant(web.writes[0], webs))
    for op in scopes:
        if op.accumulates or (op.name != "input" and any(webs[name].is_variable for name in op.written)):
            for name in op.written:
                webs[name].is_variable = True
    return points


def is_constant(op: Operation, webs: Mapping[str, Web]) -> bool:
    """Whether an operation moves a number, or the address of a variable, which can stand wherever it is read."""
    return op.name == "mov" and not any(name in webs or name.startswith("%") for name in op.read)
