"""A loaded module's variables: where each lies, and what it starts with."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from ptxgen.errors import InputError, UnsupportedError
from ptxgen.ir import nodes
from ptxgen.ir.initializers import Element, Reference, read_initializer
from ptxgen.ir.program import Program
from ptxgen.ir.scope import Declaration, Scope
from ptxgen.isa.types import TYPES
from ptxgen.sim.constants import constant_bits
from ptxgen.sim.spaces import GENERIC, PAGE, RANGES, RANKED, SHARED_BASE, VARIABLE_BITS, Heap, Region
from ptxgen.sim.storage import Array

_LIMITS = {"const": 64 << 10, "local": 512 << 10, "param": 512 << 10, "global": 1 << 32}


class Statics:
    """The variables that the kernels of one module share. Its global variables live as long as this does."""

    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self.constants: dict[int, Region] = {}
        self.addresses: dict[int, int] = {}
        self.owned: list[int] = []
        weakref.finalize(self, _free, heap, self.owned).atexit = False


class Image:
    """The addresses and initial contents of the variables that one kernel can reach."""

    def __init__(self, program: Program, entry: nodes.Function, statics: Statics) -> None:
        self.constants = statics.constants
        self.locals: dict[int, tuple[str, int]] = {}
        """By window: the name and size of each local variable, of which every batch makes its own."""
        self.functions: dict[int, nodes.Function] = {}
        self._addresses = dict(statics.addresses)
        self._windows: dict[Hashable, int] = {}
        self._statics, self._source = statics, program.source

        self.param_offsets, self.param_bytes = nodes.lay_out(entry.params)
        if self.param_bytes > _LIMITS["const"]:
            raise InputError(f"{entry.name} has {self.param_bytes} bytes of parameters, more than a launch can pass.")
        for param, offset in zip(entry.params, self.param_offsets, strict=True):
            self._addresses[id(param)] = RANGES["param"].start + offset
        self._lay_out_shared(program.shared_variables(entry))
        fillers = [self._place(item, program.scope) for item in program.reachable(entry)]
        for fill in filter(None, fillers):  # An initialiser may name what is declared after it.
            fill()
        statics.addresses = self._addresses

    def address(self, declaration: Declaration | None) -> int:
        return self._addresses[id(declaration)]

    def local(self, variable: nodes.Variable, key: Hashable) -> int:
        """Return the address of a local variable. Each `key` gets an address of its own."""
        window = self._windows.setdefault(key, (RANGES["local"].start >> VARIABLE_BITS) + len(self._windows))
        self.locals[window] = f"the variable {variable.name}", self._checked(variable, variable.nbytes)
        return window << VARIABLE_BITS

    def _checked(self, variable: nodes.Variable, size: int) -> int:
        if not 0 <= size <= _LIMITS[variable.space]:
            raise InputError(
                f"{variable.name} has {size} bytes, and the limit in .{variable.space} is {_LIMITS[variable.space]}.",
                f"{self._source}:",
            )
        return size

    def _lay_out_shared(self, variables: list[nodes.Variable]) -> None:
        self._shared: list[tuple[int, nodes.Variable]] = []
        self._dynamic_start: int | None = None
        self.static_shared = nodes.lay_out(variables)[1]
        free = SHARED_BASE
        for variable in variables:
            step = max(variable.alignment, 1024 if None in variable.dims else PAGE)
            start = self._addresses[id(variable)] = free + -free % step
            if None in variable.dims:
                self._dynamic_start = free = start
            else:
                self._shared.append((start, variable))
                free = start + variable.nbytes + PAGE
        if not SHARED_BASE <= free < RANKED:
            raise InputError("The shared variables are larger than any GPU's shared memory.", f"{self._source}:")
        self.page_ends: Array | None = None
        """For each page of shared memory, where its variable ends; None if there are no gaps."""
        if len(self._shared) + (self._dynamic_start is not None) > 1:
            self.page_ends = np.zeros(free // PAGE + 1, np.uint32)
            for start, variable in self._shared:
                self.page_ends[start // PAGE : math.ceil((start + variable.nbytes) / PAGE)] = start + variable.nbytes
            self.page_ends[-1] = RANKED

    def shared_end(self, dynamic: int) -> int:
        """The bytes that a block's shared memory spans, with the gaps between variables."""
        if self._dynamic_start is not None:
            return self._dynamic_start + dynamic - SHARED_BASE
        return self._shared[-1][0] + self._shared[-1][1].nbytes - SHARED_BASE if self._shared else dynamic

    def shared_variable_near(self, address: int) -> str:
        start, variable = min(self._shared, key=lambda pair: max(pair[0] - address, address - pair[0] - pair[1].nbytes))
        return f"the variable {variable.name}, whose {variable.nbytes} bytes start at {start:#x}"

    def _place(self, item: nodes.Function | nodes.Variable, scope: Scope) -> Callable[[], None] | None:
        """Give an item its address, and return a function that writes its initial contents, if it needs one."""
        if isinstance(item, nodes.Function):
            free = GENERIC + RANGES["function"].start + 16 * len(self._addresses)
            self.functions[self._addresses.setdefault(id(item), free)] = item
        if isinstance(item, nodes.Function) or item.space not in ("global", "const") or id(item) in self._addresses:
            return None
        if item.type not in TYPES or item.linkage == "extern":
            why = "is defined in another module" if item.type in TYPES else f"is a {item.type}"
            raise UnsupportedError(f"The simulator cannot use {item.name}, which {why}.", f"{self._source}:")
        count, elements = read_initializer(item, self._source)
        size, name = self._checked(item, count * TYPES[item.type].bits // 8), f"the variable {item.name}"
        if item.space == "global":
            self._statics.owned.append(address := self._statics.heap.allocate(size, name))
            region = self._statics.heap.at(address)
        else:
            address = RANGES["const"].start + (len(self.constants) << VARIABLE_BITS)
            if address not in RANGES["const"]:
                raise UnsupportedError(f"The simulator takes {len(self.constants)} constant variables at most.")
            region = self.constants[address >> VARIABLE_BITS] = Region.fresh("const", name, size)
        self._addresses[id(item)] = address
        return lambda: self._fill(region.define(0), item, iter(elements), scope)

    def _fill(self, region: Region, variable: nodes.Variable, elements: Iterator[Element], scope: Scope) -> None:
        type_, view = TYPES[variable.type], region.data.data
        width = type_.bits // 8
        for position, value in elements:
            number = self._resolve(value, scope) if isinstance(value, Reference) else value
            view[position * width : (position + 1) * width] = constant_bits(number, type_).to_bytes(width, "little")

    def _resolve(self, reference: Reference, scope: Scope) -> int:
        symbol = scope.find(reference.name)
        if symbol is None or id(symbol.declaration) not in self._addresses:
            raise InputError(f"An initialiser names {reference.name}, which has no address.", f"{self._source}:")
        address = self.address(symbol.declaration)
        return reference.select(address + GENERIC * (reference.generic and address < GENERIC))


def _free(heap: Heap, addresses: list[int]) -> None:
    for address in addresses:
        heap.free(address)
