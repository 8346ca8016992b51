"""A tile in registers."""

import inspect
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import numpy as np
from attrs import evolve, frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.constants import bits_of
from ptxgen.builder.convert.bits import as_word, vector
from ptxgen.builder.values import Reg, Var
from ptxgen.errors import BuildError
from ptxgen.formats.convert import to_numpy
from ptxgen.formats.elements import Element
from ptxgen.isa.types import bf16, f16, u32
from ptxgen.layout.nested import Index
from ptxgen.signatures import checked
from ptxgen.tiles import lanes
from ptxgen.tiles.elements import bits_in_tile, converted, element_of
from ptxgen.tiles.partition import Partition, Shape, static_shape
from ptxgen.tiles.thread import Thread
from ptxgen.tiles.words import fields_of, gather

Operand = Any
"""An operand of a fragment's arithmetic: a fragment, a register or a number."""


class Tile(Protocol):
    """A tile in shared or global memory."""

    def _load(self, thread: Thread, partition: Partition) -> "Fragment": ...
    def _store(self, fragment: "Fragment") -> None: ...


def load(thread: Thread, partition: Partition, tile: Tile) -> "Fragment":
    if len(partition.threads) > thread.count:
        raise BuildError(
            f"{len(partition.threads)} threads share {partition}, and this slice is one of {thread.count}; "
            "load it with a slice of the product or the copy that the partition is from."
        )
    return require_tile(tile, partition)._load(thread, partition)


def _shape_of(tile: Any) -> Any:
    if not hasattr(tile, "_load"):
        raise BuildError(f"Expected a SharedTile or a GlobalTensor, not {tile!r}.")
    return tile.shape


def _require_takes(function: Callable[..., Any], count: int, what: str) -> None:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        raise BuildError(f"The function is called with {what}, so it must take {count} arguments.") from None
    except ValueError:  # Some built-in functions have no signature.
        pass


def require_tile(tile: Any, partition: Partition) -> Any:
    if not all(type(size) is int for size in _shape_of(tile)) or tile.shape != partition.shape:
        raise BuildError(f"{tile} is not the shape of {partition}; cut that out with local_tile or a slice.")
    return tile


def _arithmetic(name: str, *, reflected: bool = False) -> Callable[["Fragment", Operand], "Fragment"]:
    def apply(self: "Fragment", other: Operand) -> "Fragment":
        if isinstance(other, Fragment) and other.shape > self.shape:
            return other._combine(name, self, reflected=not reflected)
        return self._combine(name, other, reflected=reflected)

    return apply


@checked(BuildError)
@frozen(eq=False, slots=False, repr=False)
class Fragment:
    """A tile in registers: the values that each thread holds of it, as its `partition` assigns them.

    Elements of under 32 bits are packed into `registers`, in the partition's order. A fragment is immutable, as a
    register is, unless it comes from `var`. Arithmetic is elementwise, and broadcasts a smaller fragment over a larger
    one: each of its elements applies to a block, such as a whole row.
    """

    _MADE_BY = "from mma.load, copy.load or mma.zeros"

    _thread: Thread
    partition: Partition
    element: Element
    registers: tuple[Reg[Any], ...]

    __array_ufunc__ = None

    @classmethod
    def of(cls, thread: Thread, partition: Partition, values: Sequence[Reg[Any]]) -> "Fragment":
        """Return the fragment whose values are these registers, one for each value of the partition."""
        if not all(isinstance(value, Reg) and value.type is values[0].type for value in values):
            raise BuildError("The values of a fragment must be registers of one type; k.mov(type, number) makes one.")
        k, element = thread.k, element_of(values[0].type)
        if (bits := bits_in_tile(element)) < 32:
            values = gather(k, [(as_word(k, value), 0) for value in values], bits)
        return cls(thread, partition, element, tuple(values))

    @classmethod
    def full(cls, thread: Thread, partition: Partition, element: Element, value: float) -> "Fragment":
        """Return a fragment with `value` in every element."""
        if (bits := bits_in_tile(element)) >= 32:
            return cls(thread, partition, element, (thread.k.mov(element.ptx, value),) * len(partition))
        if element.ptx.kind == "float":
            code = int(np.array(value).astype(to_numpy(element)).view(f"u{max(1, bits // 8)}"))
        else:
            code = bits_of(value, element.ptx) % (1 << bits)
        word = sum(code << shift for shift in range(0, 32, bits))
        return cls(thread, partition, element, (thread.k.mov(u32, word),) * -(-len(partition) * bits // 32))

    def __repr__(self) -> str:
        return f"{self.partition} in {self.element}"

    @property
    def k(self) -> Builder:
        """The builder that the fragment belongs to."""
        return self._thread.k

    @property
    def shape(self) -> Shape:
        """The rows and columns of the whole tile."""
        return self.partition.shape

    @property
    def bits(self) -> int:
        """The bits that one element takes in a register, where fp6 takes a byte."""
        return bits_in_tile(self.element)

    @property
    def T(self) -> "Fragment":
        """The transposed tile, in the same registers."""
        return evolve(self, partition=self.partition.T)

    @property
    def values(self) -> list[Reg[Any]]:
        """This thread's values, unpacked into a register each."""
        if self.bits >= 32:
            return list(self.registers)
        if self.bits < 8:
            raise BuildError(f"A register holds no single {self.element}; widen them first, with to(f32).")
        return [value for word in self.registers for value in self.k.unpack(word, self.element.ptx)][
            : len(self.partition)
        ]

    def coordinates(self) -> list[tuple[Index, Index]]:
        """Return the row and the column of each value, as u32 registers, or as numbers where all threads agree."""
        corner, offsets = self._thread.corner(self.partition), self.partition.values.T.tolist()
        rows, columns = (
            {n: start + n for n in dict.fromkeys(each)} for start, each in zip(corner, offsets, strict=True)
        )
        return [(rows[row], columns[column]) for row, column in zip(*offsets, strict=True)]

    def pick(self, positions: Sequence[int]) -> list[Reg[Any]]:
        """Return the values at these positions of the partition, packed as `registers` are."""
        if self.bits >= 32:
            return [self.registers[position] for position in positions]
        fields = fields_of(self.registers, self.bits)
        return gather(self.k, [fields[position] for position in positions], self.bits)

    def _with(self, partition: Partition, positions: Sequence[int]) -> "Fragment":
        return evolve(self, partition=partition, registers=tuple(self.pick(positions)))

    def __getitem__(self, key: Any) -> "Fragment":
        return self._with(*self.partition.cut(key))

    def retile(self, partition: Partition) -> "Fragment":
        """Return the same elements in another partition's order, such as an accumulator as the next product's A.

        No value moves between threads, so each thread must hold its elements of the new partition already.
        """
        if partition is self.partition:
            return self
        if (positions := self.partition.find(partition)) is None:
            raise BuildError(
                f"This is {self.partition}, and {partition} has its elements in other threads.\n"
                "Load it with the partition that it is used with, or pass it through a shared tile."
            )
        return self._with(partition, positions)

    def to(self, element: Any) -> "Fragment":
        """Return the fragment converted to a float type."""
        registers = converted(self.k, self.registers, len(self.partition), self.element, element_of(element))
        return evolve(self, element=element_of(element), registers=tuple(registers))

    def var(self, name: str | None = None) -> "Fragment":
        """Return a copy in variables, which can be assigned to with `set` and with operators such as `+=`."""
        return evolve(self, registers=tuple(self.k.var(register, name=name) for register in self.registers))

    def variables(self) -> list[Var[Any]]:
        """Return the registers of a fragment that came from `var`, or raise `BuildError` for any other."""
        if not all(isinstance(register, Var) for register in self.registers):
            raise BuildError(f"{self} cannot be assigned to; make a variable of it first, with .var().")
        return list(self.registers)  # type: ignore[arg-type]

    def set(self, other: "Fragment") -> None:
        """Assign another fragment of the same shape and element type to this one, which must come from `var`."""
        if other.element != self.element:
            raise BuildError(f"{self} is set to a fragment of {self.element}, not to {other!r}; convert it with to.")
        targets, sources = self.variables(), other.retile(self.partition).registers
        if any(
            source is not target and isinstance(source, Var) for source, target in zip(sources, targets, strict=True)
        ):
            sources = tuple(source.get() for source in sources)
        for target, source in zip(targets, sources, strict=True):
            target.set(source)

    def _spread(self, other: "Fragment") -> "Fragment":
        if other.shape == self.shape:
            return other.retile(self.partition)
        coarse = other.retile(self.partition.coarsened(other.shape))
        blocks = (self.partition.values // (np.array(self.shape) // other.shape)).tolist()
        return coarse._with(self.partition, [coarse.partition.positions[tuple(block)] for block in blocks])

    def load_matching(self, tile: Any) -> "Fragment":
        """Load a tile, and return it as a fragment that can be combined with this one.

        The tile has this shape, or a smaller one that is broadcast, such as a bias.
        """
        return load(self._thread, self.partition.coarsened(static_shape(_shape_of(tile))), tile)

    def map(self, function: Callable[..., Reg[Any]], *others: Operand) -> "Fragment":
        """Return the fragment of `function(value, *other_values)` for each element. `others` are broadcast."""
        _require_takes(function, 1 + len(others), "a value, and one of each other operand")
        columns = [self._spread(x).values if isinstance(x, Fragment) else [x] * len(self.partition) for x in others]
        results = [function(*row) for row in zip(self.values, *columns, strict=True)]
        return Fragment.of(self._thread, self.partition, results)

    def map_indexed(self, function: Callable[[Reg[Any], Index, Index], Reg[Any]]) -> "Fragment":
        """Return the fragment of `function(value, row, column)` for each element."""
        _require_takes(function, 3, "a value, its row and its column")
        results = [function(value, *at) for value, at in zip(self.values, self.coordinates(), strict=True)]
        return Fragment.of(self._thread, self.partition, results)

    def _combine(self, name: str, other: Operand, *, reflected: bool) -> "Fragment":
        if not issubclass(type(other), Fragment | Reg | numbers.Real):
            raise BuildError(f"A fragment's operand is a number, a register or a fragment, not {other!r}; load a tile.")
        alike = isinstance(other, Fragment) and self.element == other.element
        if name == "mul" and alike and self.element.ptx in (f16, bf16):  # In pairs; sm_80 has no other way for bf16.
            both, pair = zip(self.registers, self._spread(other).registers, strict=True), vector(self.element.ptx, 2)
            products = (self.k.fma(a.view(pair), b.view(pair), -0.0).view(u32) for a, b in both)
            return evolve(self, registers=tuple(products))
        function = getattr(operator, name)
        return self.map((lambda a, b: function(b, a)) if reflected else function, other)

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("truediv"), _arithmetic("truediv", reflected=True)

    def _updated(self, value: "Fragment") -> "Fragment":
        if not isinstance(self.registers[0], Var):
            return value
        self.set(value)
        return self

    def __iadd__(self, other: Operand) -> "Fragment":
        return self._updated(self + other)

    def __isub__(self, other: Operand) -> "Fragment":
        return self._updated(self - other)

    def __imul__(self, other: Operand) -> "Fragment":
        return self._updated(self * other)

    def __itruediv__(self, other: Operand) -> "Fragment":
        return self._updated(self / other)

    def fold(self, op: Literal["add", "max", "min"], axis: int) -> "Fragment":
        """Return each thread's own values reduced along an axis, with no shuffles. `reduce` can finish it later."""
        return Fragment.of(self._thread, *lanes.fold(self.k, self.partition, self.values, op, axis))

    def reduce(self, op: Literal["add", "max", "min"], axis: int) -> "Fragment":
        """Return the tile reduced to one row (axis 0) or one column (axis 1), by shuffles within each warp."""
        folded = lanes.fold(self.k, self.partition, self.values, op, axis)
        return Fragment.of(self._thread, *lanes.reduce(self.k, *folded, op, axis))

    def widened(self, run: int) -> "Fragment":
        """Return the tile after lanes have traded values, so each holds `run` neighbours of a row if it can."""
        fragment, step = self, 1
        while step < run and self.bits <= 32:
            if (0, step) not in fragment.partition.positions:
                if not (trade := lanes.plan_trade(fragment.partition, step, run)):
                    break
                kept, given = (fragment.pick(half) for half in trade.halves)
                kept, given = lanes.trade(self._thread, trade.lane_bit, kept, given)
                if self.bits < 32:
                    count = len(trade.halves[0])
                    fields = [field for half in (kept, given) for field in fields_of(half, self.bits)[:count]]
                    kept, given = gather(self.k, fields, self.bits), []
                fragment = evolve(self, partition=trade.result, registers=(*kept, *given))
            step *= 2
        return fragment

    def store(self, tile: Tile) -> None:
        """Store the fragment in a shared or global tile, converted to that tile's element type.

        For global memory, lanes first trade values so that the stores are as wide as possible.
        """
        element = require_tile(tile, self.partition).element
        tile._store(self.to(element))

    def words(self, positions: Sequence[int]) -> list[Reg[u32]]:
        """Return the values at these positions as the u32 words that memory would hold."""
        picked = self.pick(positions)
        return [
            w
            for x in picked
            for w in (self.k.unpack(x, u32) if self.bits == 64 else [x.view(u32) if x.type is not u32 else x])
        ]

    @classmethod
    def from_runs(
        cls,
        thread: Thread,
        partition: Partition,
        element: Element,
        runs: Sequence[tuple[Sequence[int], Sequence[Reg[Any]]]],
    ) -> "Fragment":
        """Return the fragment for loaded words. Each run is some values' positions, and the words that hold them."""
        k, bits = thread.k, bits_in_tile(element)
        placed: dict[int, Any] = {}
        for positions, words in runs:
            words = [word.view(u32) if word.type is not u32 or isinstance(word, Var) else word for word in words]
            parts: Any = fields_of(words, bits) if bits < 32 else words
            if bits == 64:
                parts = [k.pack(words[i : i + 2]) for i in range(0, len(words), 2)]
            placed.update(zip(positions, parts, strict=False))
        ordered = [placed[position] for position in range(len(partition))]
        registers = gather(k, ordered, bits) if bits < 32 else [part.view(element.ptx) for part in ordered]
        return cls(thread, partition, element, tuple(registers))
