"""The control-flow graph of a function, its loops, and making it reducible."""

from collections.abc import Callable, Iterable, Sequence

from attrs import define, field

from ptxgen.ir import nodes
from ptxgen.isa.types import Type, pred, u32
from ptxgen.lift.operations import Operation, move, operation

NewRegister = Callable[[str, Type], str]
_MOST_REPAIRS = 16


@define(eq=False, repr=False)
class Block:
    """Operations that run in sequence, and then branches, of which the first whose guard holds is taken."""

    position: float
    """Where it stood in the text."""
    operations: list[Operation] = field(factory=list)
    branches: list[tuple[Operation, "Block"]] = field(factory=list)

    @property
    def successors(self) -> list["Block"]:
        return [block for _, block in self.branches]

    def branch(self, target: "Block", guard: str | None = None) -> None:
        self.branches.append((Operation("bra", guard=guard), target))


def split(operations: Sequence[Operation]) -> tuple[Block, Block]:
    """Return the first and the last block of a function. Nothing branches to the first."""
    labelled = {op.target: Block(i) for i, op in enumerate(operations) if op.name == "label"}
    blocks = [Block(-1)]
    for position, op in enumerate(operations):
        current = blocks[-1]
        if op.name == "label":
            current.branch(labelled[op.target])
            blocks.append(labelled[op.target])
        elif op.name == "bra":
            current.branches.append((op, labelled[op.target]))
            blocks.append(Block(position + 0.5))
            if op.guard:
                current.branch(blocks[-1])
        else:
            current.operations.append(op)
            if op.name in ("exit", "trap") and not op.guard:
                blocks.append(Block(position + 0.5))
    for block in blocks:
        _spread_constants(block)
        block.branches = [(op, _past_empty(target)) for op, target in block.branches]
    return blocks[0], blocks[-1]


def _spread_constants(block: Block) -> None:
    """Make each copy of a register that this block has set to a constant a move of that constant."""
    setters: dict[nodes.Operand, Operation] = {}
    for op in block.operations:
        if op.name == "mov" and (setter := setters.get(op.sources[0])) and setter.type.bits == op.type.bits:
            op.sources = setter.sources
        for name in op.written:
            setters.pop(name, None)
        if op.name == "mov" and not op.guard and isinstance(op.sources[0], int | nodes.Float):
            setters[op.results[0]] = op


def _past_empty(block: Block) -> Block:
    """Return where a chain of blocks that only jump leads."""
    seen = set()
    while not block.operations and len(block.branches) == 1 and block not in seen:
        seen.add(block)
        block = block.successors[0]
    return block


def in_order(entry: Block) -> list[Block]:
    """Return the reachable blocks in reverse postorder, which keeps to the order of the text where it can.

    The block that returns comes last, even after those that trap, since Python's `return` cannot stand in a `with`.
    """
    finished, seen = [], {entry}
    stack = [(entry, sorted(entry.successors, key=lambda block: block.position))]
    while stack:
        pending = stack[-1][1]
        if not pending:
            finished.append(stack.pop()[0])
        elif (successor := pending.pop()) not in seen:
            seen.add(successor)
            stack.append((successor, sorted(successor.successors, key=lambda block: block.position)))
    finished.reverse()
    return sorted(finished, key=lambda block: any(op.name == "output" for op in block.operations[:1]))


def find_loops(blocks: Sequence[Block]) -> tuple[dict[Block, set[Block]], list[Block]]:
    """Return each loop's blocks by its header, and the entries of the first loop that has several, if one has."""
    index = {block: number for number, block in enumerate(blocks)}
    predecessors: dict[Block, list[Block]] = {block: [] for block in blocks}
    for block in blocks:
        for successor in block.successors:
            predecessors[successor].append(block)
    loops = {}
    for header in blocks:
        pending = [block for block in predecessors[header] if index[block] >= index[header]]
        if pending:
            loops[header], entries = {header}, {header}
            for block in pending:
                if block not in loops[header]:
                    loops[header].add(block)
                    pending += [other for other in predecessors[block] if index[other] >= index[header]]
                    entries.update(block for other in predecessors[block] if index[other] < index[header])
            if len(entries) > 1:
                return loops, sorted(entries, key=index.__getitem__)
    return loops, []


def dispatch(blocks: Iterable[Block], targets: Sequence[Block], new_register: NewRegister) -> None:
    """Route every branch to one of `targets` through one new place, which picks the target by a register."""
    state, numbers = new_register("state", u32), {target: number for number, target in enumerate(targets)}
    first = targets[-1]
    for target in reversed(targets[:-1]):
        chosen = new_register("chosen", pred)
        test = Block(target.position, [operation("setp.eq.u32", chosen, state, numbers[target])])
        test.branch(target, chosen)
        test.branch(first)
        first = test
    for block in blocks:
        for place, (op, target) in enumerate(block.branches):
            if target in numbers:
                choice = Block(block.position, [move(u32, state, numbers[target])])
                choice.branch(first)
                block.branches[place] = op, choice


def make_reducible(entry: Block, new_register: NewRegister) -> None:
    """Give every loop a single entry, as `with k.loop()` needs."""
    for _ in range(_MOST_REPAIRS):
        if not (entries := find_loops(blocks := in_order(entry))[1]):
            return
        dispatch(blocks, entries, new_register)
    flatten(entry, new_register)


def flatten(entry: Block, new_register: NewRegister) -> None:
    """Turn the whole function into one loop that runs a block in each iteration."""
    blocks = in_order(entry)
    dispatch(blocks, sorted(blocks[1:], key=lambda block: block.position), new_register)
