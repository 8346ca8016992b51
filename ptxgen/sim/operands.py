"""Reading and writing an instruction's operands."""

from collections.abc import Callable

import numpy as np

from ptxgen.errors import UnsupportedError
from ptxgen.ir import nodes
from ptxgen.ir.match import SINK, elements, unwrap
from ptxgen.ir.scope import Scope, Symbol
from ptxgen.isa import types
from ptxgen.isa.operands import Either, Memory, Name, Slot, Tensor, Value, Values
from ptxgen.sim.batch import Batch
from ptxgen.sim.constants import constant_bits
from ptxgen.sim.registers import Registers
from ptxgen.sim.spaces import GENERIC, in_block
from ptxgen.sim.special import special
from ptxgen.sim.step import Reader, Writer
from ptxgen.sim.storage import Array, numpy_type, unsigned


class Operands:
    """Makes readers and writers for the operands in one scope.

    `address_of` gives a variable's or a function's address.
    """

    def __init__(self, registers: Registers, address_of: Callable[[Symbol], int], scope: Scope) -> None:
        self.registers, self.address_of, self._scope = registers, address_of, scope

    def symbol(self, operand: nodes.Operand) -> Symbol:
        symbol = self._scope.find(str(operand))
        if symbol is None:  # The table's check has seen every other name.
            raise UnsupportedError(f"The simulator cannot read from {operand}.")
        return symbol

    def reader(self, slot: Slot, operand: nodes.Operand) -> Reader:
        if isinstance(slot, Value):
            return self.value(unwrap(operand), slot.type)
        if isinstance(slot, Values):
            parts = [self.value(part, item.type) for item, part in elements(slot, operand)]
            return lambda batch: [read(batch) for read in parts]
        if not isinstance(operand, nodes.Address):
            return self.value(operand, types.u64)
        address = self._address(operand, slot.space if isinstance(slot, Memory) else "generic")
        if isinstance(slot, Tensor):
            coordinates = self.reader(slot.coordinates, operand.extra[0])
            return lambda batch: (address(batch), coordinates(batch))
        return address

    def _address(self, operand: nodes.Address, space: str) -> Reader:
        """Return the reader of an address in `space`. A shared address in a register of 32 bits wraps at that width."""
        symbol, short = self.symbol(operand.base) if operand.base else None, space.startswith("shared")
        if symbol is None or symbol.space != "reg":
            address = (self.address_of(symbol) if symbol else 0) + operand.offset
            if space == "generic" and symbol and symbol.space != "global":
                address += GENERIC
            return _constant(address, types.u32 if short else types.u64)
        place = self.registers.place(symbol)
        wide = self.registers.dtype(symbol).itemsize == 8
        dtype = np.dtype(np.uint32 if short and not wide else np.uint64)
        if not operand.offset and dtype == self.registers.dtype(symbol):
            return lambda batch: batch.registers[place]
        offset = dtype.type(operand.offset % (1 << 8 * dtype.itemsize))
        return lambda batch: batch.registers[place] + offset

    def value(self, operand: nodes.Operand, type_: types.Type) -> Reader:
        if isinstance(operand, int | nodes.Float):
            return _constant(operand, type_)
        if isinstance(operand, nodes.Not):
            positive = self.value(operand.name, type_)
            return lambda batch: ~positive(batch)
        name, offset = (operand.name, operand.offset) if isinstance(operand, nodes.Offset) else (operand, 0)
        symbol, dtype, bits = self.symbol(name), numpy_type(type_), numpy_type(types.raw(type_))
        if symbol.space not in ("reg", "special"):
            address = _constant(self.address_of(symbol) + offset, type_)
            return _in_own_block(address) if symbol.space == "shared" and type_.bits >= 32 else address
        if offset:
            base, addend = self.value(name, type_), _constant(offset, type_)
            return lambda batch: base(batch) + addend(batch)
        if symbol.space == "special":
            read = special(symbol.name, bits)
            return lambda batch: read(batch).view(dtype)
        place, held = self.registers.place(symbol), self.registers.dtype(symbol)
        if held == dtype:
            return lambda batch: batch.registers[place]
        if held == bits:
            return lambda batch: batch.registers[place].view(dtype)
        if held.kind == "V":
            raise UnsupportedError(f"The simulator cannot read the 128-bit register {symbol.name} as {type_}.")
        return lambda batch: batch.registers[place].astype(bits).view(dtype)

    def writer(self, slot: Slot, operand: nodes.Operand) -> Writer:
        if isinstance(slot, Values | Either):
            return write_each([self.writer(item, part) for item, part in elements(slot, operand)])
        if isinstance(slot, Name) or unwrap(operand) == SINK:
            return lambda batch, value: None
        symbol = self.symbol(unwrap(operand))
        if isinstance(slot, Value) and self.registers.dtype(symbol).kind == "V" and slot.type.bits < 128:
            raise UnsupportedError(f"The simulator cannot write a {slot.type} to the 128-bit register {symbol.name}.")
        return self.register_writer(symbol)

    def register_writer(self, symbol: Symbol) -> Writer:
        place, dtype = self.registers.place(symbol), self.registers.dtype(symbol)
        masked = not self.registers.is_temporary(symbol)

        def write(batch: Batch, value: Array) -> None:
            if value.itemsize == dtype.itemsize:
                value = value.view(dtype)
            else:  # A wider register gets a signed value sign-extended, and any other zero-extended.
                value = (value if value.dtype.kind == "i" else unsigned(value)).astype(dtype)
            if masked and batch.writes is not None:
                value = np.where(batch.writes, value, batch.registers[place])
            batch.registers[place] = value

        return write


def write_each(writers: list[Writer]) -> Writer:
    """Return the writer of a list of results."""

    def write_all(batch: Batch, values: list[Array]) -> None:
        for write, value in zip(writers, values, strict=True):
            write(batch, value)

    return write_all


def _in_own_block(address: Reader) -> Reader:
    """Return the reader of a shared variable's address. In a cluster, the address names its block's rank."""

    def make(batch: Batch) -> Array:
        blocks, plain = batch.launch.cluster_size, address(batch)
        return in_block(unsigned(plain), batch.block_of % blocks).view(plain.dtype) if blocks > 1 else plain

    return lambda batch: batch.unit(make)


def _constant(constant: int | nodes.Float, type_: types.Type) -> Reader:
    bits, dtype = constant_bits(constant, type_), numpy_type(type_)
    return lambda batch: batch.constant(bits, dtype)
