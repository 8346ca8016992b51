"""From a reducible control-flow graph to nested loops, conditionals and blocks.

Blocks are laid down in order. Before each one, the statements from the first jump to it onward are closed off: as an
`If` where they have that shape, and else as a `Region` that the jumps break out of.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from attrs import define, evolve

from ptxgen.lift.flow import Block, find_loops
from ptxgen.lift.operations import Operation

_MOST_BRANCHES = 3
"""With more jumps to one place, a labelled block reads better than nested conditionals."""


class Goal(NamedTuple):
    """Where a jump goes: forward to a block, or back to it as its loop's header."""

    block: Block
    is_back: bool = False


@define(eq=False)
class Jump:
    """A jump to `goal`, or with None a return. It is taken where the guard of `branch` holds, or if `negated` fails."""

    goal: Goal | None
    branch: Operation | None = None
    negated: bool = False


@define(eq=False, slots=False)
class Compound:
    body: "list[Statement]"

    @property
    def bodies(self) -> "list[list[Statement]]":
        return [self.body]

    @cached_property
    def jumps(self) -> Counter[Goal]:
        """How many jumps inside it go to each goal outside it."""
        found = Counter[Goal]()
        for statement in (statement for body in self.bodies for statement in body):
            found.update(_jumps(statement))
        return Counter({goal: count for goal, count in found.items() if not self.catches(goal)})

    def catches(self, goal: Goal) -> bool:
        return False


@define(eq=False, slots=False)
class If(Compound):
    branch: Operation
    negated: bool
    otherwise: "list[Statement]"

    @property
    def bodies(self) -> "list[list[Statement]]":
        return [self.body, self.otherwise]


@define(eq=False, slots=False)
class Region(Compound):
    """A block or, with a `header`, a loop. A jump to one of `ends` leaves it."""

    ends: frozenset[Goal]
    header: Block | None = None

    def catches(self, goal: Goal) -> bool:
        return goal in self.ends or goal == (self.header, True)


Statement = Block | Jump | If | Region


def _jumps(statement: Statement) -> dict[Goal, int]:
    if isinstance(statement, Compound):
        return statement.jumps
    return {statement.goal: 1} if isinstance(statement, Jump) and statement.goal else {}


def depth(statements: Sequence[Statement]) -> int:
    """Return how deep the `with` blocks of these statements nest."""
    deepest, level = 0, list(statements)
    while inner := [body for each in level if isinstance(each, Compound) for body in each.bodies]:
        deepest, level = deepest + 1, [statement for body in inner for statement in body]
    return deepest


def structure(blocks: Sequence[Block], last: Block | None) -> list[Statement]:
    """Return the statements of blocks in reverse postorder. A jump to `last`, if it is given, becomes a return."""
    loops, index = find_loops(blocks)[0], {block: number for number, block in enumerate(blocks)}

    def sequence(members: Sequence[Block], header: Block | None) -> list[Statement]:
        statements: list[Statement] = []
        waiting, done = Counter[Goal](), set[Block]()
        for block in members:
            if block in done or block is last:
                continue
            start, goal = len(statements), Goal(block)
            while waiting[goal]:
                start -= 1
                waiting[goal] -= _jumps(statements[start]).get(goal, 0)
            statements[start:] = _closed(statements[start:], goal)
            added: list[Statement]
            if block in loops and block is not header:
                body = sequence(sorted(loops[block], key=index.__getitem__), block)
                added = [Region(_falling(body, Goal(block, is_back=True)), frozenset(), block)]
                done |= loops[block]
            else:
                added = [block, *jumps(block)]
            statements += added
            for statement in added:
                waiting.update(_jumps(statement))
        return statements

    def jumps(block: Block) -> Iterator[Jump]:
        for op, target in block.branches:
            yield Jump(
                None if target is last else Goal(target, index[target] <= index[block]), op if op.guard else None
            )

    statements = sequence(blocks, None)
    final = statements[-1]
    return statements[:-1] if isinstance(final, Jump) and not final.goal and not final.branch else statements


def _closed(statements: list[Statement], goal: Goal) -> list[Statement]:
    """Return statements that reach their own end wherever the given ones jump to `goal`."""
    statements = _falling(statements, goal)
    start = next((i for i, statement in enumerate(statements) if goal in _jumps(statement)), None)
    return statements if start is None else [*statements[:start], Region(statements[start:], frozenset([goal]))]


def _falling(statements: list[Statement], goal: Goal) -> list[Statement]:
    """Return equivalent statements with fewer jumps to `goal`, given that their end leads there too."""
    statements = list(statements)
    while statements and isinstance(final := statements[-1], Jump):
        before = statements[-2] if len(statements) > 1 else None
        if final.goal == goal:
            statements.pop()
        elif not final.branch and isinstance(before, Jump) and before.goal == goal and before.branch:
            statements[-2:] = [Jump(final.goal, before.branch, not before.negated)]
        else:
            break
    count = sum(_jumps(statement).get(goal, 0) for statement in statements)
    for place in range(0 if count <= _MOST_BRANCHES else len(statements) - 1, len(statements)):
        if goal in _jumps(statements[place]) and (joined := _joined(statements[place], statements[place + 1 :], goal)):
            return [*statements[:place], joined]
    return statements


def _joined(first: Statement, rest: list[Statement], goal: Goal) -> Statement | None:
    """Return one statement for `first`, which jumps to `goal`, and `rest`, if they have a shape that allows it."""
    if isinstance(first, Jump) and first.branch:
        return If(_falling(rest, goal), first.branch, not first.negated, [])
    if isinstance(first, Region) and not rest:
        return evolve(first, ends=first.ends | {goal})
    if isinstance(first, If) and not rest:
        return evolve(first, body=_falling(first.body, goal), otherwise=_falling(first.otherwise, goal))
    if isinstance(first, If) and not first.otherwise and first.body:
        final = first.body[-1]
        if isinstance(final, Jump) and final.goal == goal and not final.branch:
            return evolve(first, body=_falling(first.body, goal), otherwise=_falling(rest, goal))
    return None
