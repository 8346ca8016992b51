"""A function's body as one flat list of operations, on registers whose names are unique and legal in Python."""

import itertools
import keyword
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from attrs import define, evolve

from ptxgen.builder.printing import SYSTEM_CALLS
from ptxgen.errors import UnsupportedError
from ptxgen.ir import nodes
from ptxgen.ir.check import check_instruction
from ptxgen.ir.match import SINK, components, plain_operands, split_call, unwrap
from ptxgen.ir.program import Program
from ptxgen.ir.scope import Scope, Symbol, walk
from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Either, Name, Slot, Value, Values
from ptxgen.isa.table import find
from ptxgen.isa.types import TYPES, Type, b32, b64, pred, sized
from ptxgen.lift.linking import function_addresses

_IMPORTED = "WARP_SZ k math ptxgen kernel func Annotated Builder Ptr Reg Struct TensorMap".split()
_RESERVED = frozenset([*keyword.kwlist, *TYPES, *_IMPORTED])


class Names:
    """Hands out Python identifiers that resemble PTX names, each once."""

    def __init__(self, outer: "Names | None" = None) -> None:
        self._taken: set[str] = set(outer._taken if outer else _RESERVED)
        self._counts: dict[str, int] = {}

    def new(self, like: str) -> str:
        stem = re.sub(r"\W+", "_", like, flags=re.ASCII).strip("_")
        name = stem = stem if stem[:1].isalpha() else f"v{stem}"
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


@define(eq=False)
class Operation:
    """An instruction. `name` is its name in the table, or "raw" for one that the table lacks.

    "pack" and "unpack" are the vector forms of `mov`. "label", "input", "output" and "nounroll" only mark places.
    """

    name: str
    results: tuple[nodes.Operand, ...] = ()
    sources: tuple[nodes.Operand, ...] = ()
    guard: str | nodes.Not | None = None
    variant: Variant | None = None
    type: Type = b32
    """The type that a "mov" moves. A wider source is cut, and a wider result extended, as by `ld`."""
    target: str = ""
    """The label of a "bra" or a "label", the function of a "call", or the spelling of a "raw"."""
    origin: nodes.Instruction | None = None

    @property
    def accumulates(self) -> bool:
        return self.name.startswith("wgmma.mma_async")

    @property
    def written(self) -> list[str]:
        return [name for name in nodes.names_among(self.results) if name != SINK]

    @property
    def read(self) -> list[str]:
        """The names that it reads. Under a guard, a result keeps its old value, and so counts as read."""
        kept = self.results if self.guard or self.accumulates else ()
        return [name for name in nodes.names_among([self.guard, *self.sources, *kept]) if name != SINK]


def operation(spelling: str, result: str, *sources: nodes.Operand) -> Operation:
    variant = find(spelling)[0]
    return Operation(variant.name, (result,), sources, variant=variant)


def move(type_: Type, result: nodes.Operand, source: nodes.Operand) -> Operation:
    return Operation("mov", (result,), (source,), type=type_)


def renamed(operand: nodes.Operand, rename: Callable[[str], str]) -> nodes.Operand:
    """Return the operand with each name in it replaced."""
    match operand:
        case str():
            return rename(operand)
        case nodes.Offset(name) | nodes.Not(name) | nodes.Part(name):
            return evolve(operand, name=rename(name))
        case nodes.Address(base, offset, extra):
            return nodes.Address(base and rename(base), offset, tuple(renamed(x, rename) for x in extra))
        case nodes.Pair((first, second)):
            return nodes.Pair((rename(first), rename(second)))
        case nodes.Vector(items) | nodes.Arguments(items):
            return nodes.Vector(tuple(renamed(x, rename) for x in items))
    return operand


class Words(NamedTuple):
    """The registers that stand for a `.param` variable, of `bits` bits each."""

    names: tuple[str, ...]
    bits: int


def _word_layout(param: nodes.Variable) -> tuple[Type, int]:
    """Return the type and the number of the registers that stand for a parameter."""
    is_scalar = param.space == "reg" or (not param.dims and param.vector == 1)
    type_ = TYPES[param.type] if is_scalar else b64 if param.alignment >= 8 else b32
    return type_, param.vector if is_scalar else -(-param.nbytes * 8 // type_.bits)


def _widths(params: Sequence[nodes.Variable]) -> list[int]:
    return [type_.bits for type_, count in map(_word_layout, params) for _ in range(count)]


class Flattener:
    """Turns a function into `operations`. `symbols` names the variables and functions, by their declarations' ids.

    The parameters that are not in `symbols` become registers, and `ld.param` and `st.param` become moves.
    """

    def __init__(self, program: Program, function: nodes.Function, symbols: dict[int, str], names: Names) -> None:
        self._addresses = function_addresses(program)
        self._program, self._symbols, self._names = program, symbols, names
        self._registers: dict[tuple[int, str], str] = {}
        self._words: dict[int, Words] = {}
        self.types: dict[str, Type] = {}
        """The declared type of each register."""
        self.operations: list[Operation] = []
        by_value = [param for param in function.params if id(param) not in symbols]
        received = [word for param in by_value for word in self._parts(param)]
        inputs = tuple(self.register("input", self.types[word]) for word in received)
        self.operations += [Operation("input", inputs)]
        self.operations += [move(self.types[word], word, name) for word, name in zip(received, inputs, strict=True)]
        statements = list(walk(program.scope, function))
        self._tables = {
            id(label): re.findall(r"[\w$%]+", table.text)[1:]
            for (label, _), (table, _) in itertools.pairwise(statements)
            if isinstance(table, nodes.Directive) and table.text.startswith(".branchtargets")
        }
        for statement, scope in statements:
            if isinstance(statement, nodes.Label):
                self.operations.append(Operation("label", target=str(id(statement))))
            elif isinstance(statement, nodes.Directive) and re.match(r'\.pragma\s.*"nounroll"', statement.text):
                self.operations.append(Operation("nounroll"))
            elif isinstance(statement, nodes.Instruction):
                self._instruction(statement, scope)
        returned = tuple(word for result in function.results for word in self._parts(result))
        self.operations += [Operation("label", target="end"), Operation("output", (), returned)]

    def register(self, like: str, type_: Type) -> str:
        self.types[name := self._names.new(like)] = type_
        return name

    def _parts(self, param: nodes.Variable) -> tuple[str, ...]:
        if param.space != "reg":
            return self._words_of(param).names
        scope = Scope((param,))
        return tuple(self._name(name, scope) for name in components(param.name, scope.find))

    def _words_of(self, param: nodes.Variable) -> Words:
        if id(param) not in self._words:
            type_, count = _word_layout(param)
            like = re.sub(r".*_param_(?=\d)", "arg", param.name)
            self._words[id(param)] = Words(tuple(self.register(like, type_) for _ in range(count)), type_.bits)
        return self._words[id(param)]

    def _name(self, name: str, scope: Scope) -> str:
        symbol = scope.find(name)
        if name == SINK or (symbol and symbol.space == "special"):
            return name
        if symbol and symbol.space == "reg" and symbol.type:
            if symbol.key not in self._registers:
                self._registers[symbol.key] = self.register(name, symbol.type)
            return self._registers[symbol.key]
        if symbol and symbol.space not in ("function", "label") and id(symbol.declaration) in self._symbols:
            return self._symbols[id(symbol.declaration)]
        raise UnsupportedError(f"This takes the address of {name}, which the builder cannot do.")

    def _instruction(self, instruction: nodes.Instruction, scope: Scope) -> None:
        try:
            variant = check_instruction(self._program, instruction, scope)
        except UnsupportedError:
            variant = None
        try:
            found = list(self._translate(instruction, variant, scope))
        except UnsupportedError as error:
            error.where = self._program.quote(instruction)
            raise
        guard = instruction.guard and renamed(instruction.guard, lambda name: self._name(name, scope))
        assert isinstance(guard, str | nodes.Not | None)
        if guard and len(found) > 1:
            skip, opposite = (
                f"after {id(instruction)}",
                guard.name if isinstance(guard, nodes.Not) else nodes.Not(guard),
            )
            found = [Operation("bra", guard=opposite, target=skip), *found, Operation("label", target=skip)]
        elif guard:
            found[0].guard = guard
        for each in found:
            each.origin = instruction
        self.operations += found

    def _translate(self, instruction: nodes.Instruction, variant: Variant | None, scope: Scope) -> Iterator[Operation]:
        operands, name = plain_operands(instruction, scope.find), variant.name if variant else "raw"

        def rename(operand: nodes.Operand) -> nodes.Operand:
            return renamed(operand, lambda name: self._name(name, scope))

        def declaration(name: object) -> object:
            return (scope.find(str(name)) or Symbol("", "")).declaration

        if name in ("bra", "ret"):
            yield Operation("bra", target=str(id(declaration(operands[0]))) if operands else "end")
        elif name == "brx.idx":
            *others, last = (str(id(declaration(label))) for label in self._tables[id(declaration(operands[1]))])
            for number, label in enumerate(others):
                yield operation("setp.eq.u32", chosen := self.register("chosen", pred), rename(operands[0]), number)
                yield Operation("bra", guard=chosen, target=label)
            yield Operation("bra", target=last)
        elif name == "call":
            yield from self._call(operands, scope)
        elif name == "mov" and isinstance(operands[1], str) and isinstance(declaration(operands[1]), nodes.Function):
            if operands[1] not in self._addresses:
                raise UnsupportedError(f"This takes the address of {operands[1]}, which is no function of this file.")
            yield move(self.types[result := self._name(str(operands[0]), scope)], result, self._addresses[operands[1]])
        elif variant is None:
            count = int(bool(operands) and not isinstance(operands[0], nodes.Address))
            named = tuple(map(rename, operands))
            yield Operation("raw", named[:count], named[count:], target=instruction.spelling)
        else:
            count, type_ = len(variant.results), TYPES.get((variant.qualifiers or ("",))[-1], b32)
            slots = variant.results.values()
            results = tuple(self._unsunk(rename(x), slot) for x, slot in zip(operands, slots, strict=False))
            address = operands[count] if name in ("ld", "st") else None
            param = declaration(address.base) if isinstance(address, nodes.Address) else None
            if isinstance(param, nodes.Variable) and param.space == "param" and id(param) not in self._symbols:
                assert isinstance(address, nodes.Address)
                values = _items(results[0] if count else rename(operands[1]))
                yield from self._access(self._words_of(param), 8 * address.offset, type_, values, is_load=bool(count))
            elif name == "mov":
                yield from self._move(type_, results[0], rename(operands[1]))
            else:
                name = re.sub(r"^(bar|barrier)\.cta\.", r"\1.", name)
                variant = evolve(variant, name=name) if name != variant.name else variant
                yield Operation(name, results, tuple(map(rename, operands[count:])), variant=variant)

    def _unsunk(self, result: nodes.Operand, slot: Slot) -> nodes.Operand:
        """Return the result with a register in place of each sink, since a builder call gives every result."""
        if isinstance(slot, Name):
            return result
        parts = slot.items if isinstance(slot, Values | Either) else (slot,)
        names = [
            self.register("unused", part.type) if name == SINK and isinstance(part, Value) else name
            for name, part in zip(nodes.names_among([result]), parts, strict=True)
        ]
        if isinstance(result, nodes.Part):
            return result
        return names[0] if isinstance(slot, Value) else nodes.Vector(tuple(names))

    def _move(self, type_: Type, result: nodes.Operand, source: nodes.Operand) -> Iterator[Operation]:
        source = unwrap(source)
        if isinstance(result, nodes.Vector) and isinstance(source, nodes.Vector):
            copies = [self.register("copy", type_) for _ in source.items]  # The two vectors may share registers.
            yield from (move(type_, copy, item) for copy, item in zip(copies, source.items, strict=True))
            yield from (move(type_, item, copy) for copy, item in zip(copies, result.items, strict=True))
        elif isinstance(result, nodes.Vector) or isinstance(source, nodes.Vector):
            name = "pack" if isinstance(source, nodes.Vector) else "unpack"
            yield Operation(name, (result,), (source,), type=type_)
        else:
            yield move(type_, result, source)

    def _access(
        self, words: Words, start: int, type_: Type, values: Sequence[nodes.Operand], *, is_load: bool
    ) -> Iterator[Operation]:
        """Yield the operations that load or store `values` in a parameter, from its bit `start` on."""
        whole = sized("unsigned", words.bits)
        for index, value in enumerate(values):
            number, position = divmod(start + index * type_.bits, words.bits)
            if not 0 <= number < len(words.names) or position + type_.bits > words.bits:
                raise UnsupportedError("This access is misaligned, or outside its parameter.")
            word = words.names[number]
            if is_load and position:
                yield operation(f"shr.{whole}", shifted := self.register("field", whole), word, position)
                yield move(type_, value, shifted)
            elif is_load:
                yield move(type_, value, word)
            elif value != SINK and type_.bits == words.bits:
                yield move(type_, word, value)
            elif value != SINK:
                yield move(sized("unsigned", type_.bits), field := self.register("field", whole), value)
                yield operation(f"bfi.b{words.bits}", word, field, word, position, type_.bits)

    def _call(self, operands: tuple[nodes.Operand, ...], scope: Scope) -> Iterator[Operation]:
        results, name, arguments = split_call(operands)
        callee = (scope.find(name) or Symbol("", "")).declaration
        if isinstance(callee, nodes.Function) and callee.body is None and name not in SYSTEM_CALLS:
            raise UnsupportedError(f"{name} is not defined in this file; link it in before lifting.")

        def registers(items: Sequence[nodes.Operand]) -> Iterator[nodes.Operand]:
            for item in items:
                symbol = scope.find(item) if isinstance(item, str) else None
                if symbol and symbol.space == "param" and isinstance(symbol.declaration, nodes.Variable):
                    yield from self._words_of(symbol.declaration).names
                else:
                    yield from _items(renamed(item, lambda name: self._name(name, scope)))

        written, read = tuple(registers(results)), tuple(registers(arguments))
        if isinstance(callee, nodes.Function):
            yield Operation("call", written, read, target=name)
            return
        shape = [[self.types[x].bits if isinstance(x, str) else 32 for x in each] for each in (written, read)]
        done = self._names.new("called")
        for candidate, address in self._addresses.items():
            function = (self._program.scope.find(candidate) or Symbol("", "")).declaration
            if isinstance(function, nodes.Function) and [_widths(function.results), _widths(function.params)] == shape:
                yield operation("setp.ne.u64", other := self.register("other", pred), self._name(name, scope), address)
                yield Operation("bra", guard=other, target=other)
                yield Operation("call", written, read, target=candidate)
                yield from (Operation("bra", target=done), Operation("label", target=other))
        yield from (Operation("trap", variant=find("trap")[0]), Operation("label", target=done))


def _items(operand: nodes.Operand) -> tuple[nodes.Operand, ...]:
    return operand.items if isinstance(operand, nodes.Vector) else (operand,)
