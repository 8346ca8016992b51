"""The syntax tree. Two trees are equal if they are the same PTX, wherever their statements came from."""

import math
import struct
from collections.abc import Iterable, Iterator

from attrs import field, frozen

from ptxgen.errors import Location
from ptxgen.isa.targets import Version
from ptxgen.isa.types import TYPES


@frozen
class Float:
    """A floating-point constant, as the bits of an f32 or an f64."""

    bits: int
    width: int

    @property
    def value(self) -> float:
        return float(
            struct.unpack("<f" if self.width == 32 else "<d", self.bits.to_bytes(self.width // 8, "little"))[0]
        )


@frozen
class Vector:
    items: "tuple[Operand, ...]"


@frozen
class Address:
    """`[base+offset]`; tensor and texture instructions add `extra` operands inside the brackets."""

    base: str | None
    offset: int = 0
    extra: "tuple[Operand, ...]" = ()


@frozen
class Offset:
    """An address as a value: `name+offset`, without brackets."""

    name: str
    offset: int


@frozen
class Not:
    name: str


@frozen
class Part:
    """An operand of a video instruction: a register with a selector, a minus sign or both, as in `-%r1.h0`."""

    name: str
    selector: str = ""
    negated: bool = False


@frozen
class Element:
    """`array[index+offset]`, where the register `index` is optional and both count elements."""

    name: str
    index: str | None
    offset: int


@frozen
class Pair:
    """Two results joined by a bar, as in `d|p`."""

    items: tuple[str, str]


@frozen
class Arguments:
    """The parenthesised lists of `call`."""

    items: "tuple[Operand, ...]"


# A string names a register, a variable or a label.
Operand = str | int | Float | Vector | Address | Offset | Not | Part | Element | Pair | Arguments


@frozen
class Instruction:
    spelling: str
    operands: tuple[Operand, ...] = ()
    guard: str | Not | None = None
    line: int = field(default=0, eq=False)
    """The line of the text that it was parsed from."""
    origin: Location | None = field(default=None, eq=False)
    """The line of Python that built it."""


def names_in(instruction: Instruction) -> Iterator[str]:
    """Yield the registers, variables and labels that an instruction mentions."""
    return names_among([instruction.guard, *instruction.operands])


def names_among(operands: Iterable[Operand | None]) -> Iterator[str]:
    pending = list(operands)
    for operand in pending:
        match operand:
            case str(name) | Offset(name) | Not(name) | Part(name):
                yield name
            case Element(name, index):
                pending += [name, index]
            case Address(base, _, extra):
                pending += [base, *extra]
            case Vector(items) | Pair(items) | Arguments(items):
                pending += items


@frozen
class Label:
    name: str


@frozen
class Comment:
    text: str


@frozen
class Directive:
    """A directive that does not change what the code computes (`.pragma`, `.loc`, `.section`), kept as text."""

    text: str


@frozen
class Variable:
    """A register, parameter or variable. `count` is the 8 of `%r<8>`; a dimension of None is `[]`."""

    space: str
    type: str
    name: str
    count: int | None = None
    dims: tuple[int | None, ...] = ()
    align: int | None = None
    vector: int = 1
    linkage: str | None = None
    attributes: tuple[str, ...] = ()
    """What follows the type, such as `.ptr .global .align 16`."""
    initializer: str | None = None

    @property
    def _element_bytes(self) -> int:
        return self.vector * (TYPES[self.type].bits // 8 if self.type in TYPES else 16)

    @property
    def nbytes(self) -> int:
        return self._element_bytes * math.prod(dim or 0 for dim in self.dims)

    @property
    def alignment(self) -> int:
        return self.align or self._element_bytes or 1


def lay_out(variables: Iterable[Variable]) -> tuple[list[int], int]:
    """Return the offset of each variable when they are packed in order, and the offset where the last one ends."""
    offsets, end = [], 0
    for variable in variables:
        offsets.append(end + -end % variable.alignment)
        end = offsets[-1] + variable.nbytes
    return offsets, end


@frozen
class Block:
    """A `{ ... }` scope."""

    statements: "tuple[Statement, ...]"


Statement = Instruction | Label | Comment | Directive | Variable | Block


@frozen
class Function:
    """An `.entry` or a `.func`. `body` is None for a declaration, and `tuning` holds directives such as `.reqntid`."""

    kind: str
    name: str
    params: tuple[Variable, ...]
    body: Block | None
    results: tuple[Variable, ...] = ()
    tuning: tuple[tuple[str, tuple[int, ...]], ...] = ()
    linkage: str | None = None


@frozen
class Module:
    version: Version
    target: str
    items: tuple[Function | Variable | Directive | Comment, ...]
    target_options: tuple[str, ...] = ()
    address_size: int = 64
    header: str = field(default="", eq=False)
    """A comment for the top of the file."""

    @property
    def entries(self) -> dict[str, Function]:
        return {i.name: i for i in self.items if isinstance(i, Function) and i.kind == "entry" and i.body is not None}
