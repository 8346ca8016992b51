"""Assigning a function's registers to the batch's arrays."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ptxgen.ir.scope import Symbol
from ptxgen.isa.types import raw
from ptxgen.sim.storage import numpy_type


class Usage(NamedTuple):
    """The registers that one instruction uses.

    A `stretch` is a run of instructions in which lanes neither part nor meet.
    """

    stretch: int
    reads: list[Symbol]
    writes: list[Symbol]
    is_guarded: bool


class Registers:
    """Assigns each register an array of the batch. Most are temporaries, written and last read within one stretch.

    Those are written without a mask and share arrays, so that few arrays are alive and they stay in the CPU's cache.
    """

    def __init__(self, dtypes: list[np.dtype[Any]], usages: list[Usage], lasting: Iterable[Symbol]) -> None:
        self._dtypes = dtypes
        self._places: dict[Hashable, int] = {}
        self._lasting = {symbol.key for symbol in lasting}
        born: dict[Hashable, int] = {}
        last: dict[Hashable, Usage] = {}
        for usage in usages:
            self._lasting.update(s.key for s in usage.reads if born.get(s.key) != usage.stretch)
            for symbol in usage.writes:
                if born.setdefault(symbol.key, usage.stretch) != usage.stretch or usage.is_guarded:
                    self._lasting.add(symbol.key)
            last.update((symbol.key, usage) for symbol in usage.reads + usage.writes)

        free: defaultdict[np.dtype[Any], list[int]] = defaultdict(list)
        for usage in usages:
            for symbol in usage.writes:
                if self.is_temporary(symbol) and symbol.key not in self._places and free[_dtype(symbol)]:
                    self._places[symbol.key] = free[_dtype(symbol)].pop()
                self.place(symbol)
            for key, symbol in {symbol.key: symbol for symbol in usage.reads + usage.writes}.items():
                if last[key] is usage and self.is_temporary(symbol):
                    free[_dtype(symbol)].append(self._places[key])

    def is_temporary(self, symbol: Symbol) -> bool:
        return symbol.key not in self._lasting

    def place(self, symbol: Symbol) -> int:
        if symbol.key not in self._places:
            self._places[symbol.key] = len(self._dtypes)
            self._dtypes.append(_dtype(symbol))
        return self._places[symbol.key]

    def dtype(self, symbol: Symbol) -> np.dtype[Any]:
        return self._dtypes[self.place(symbol)]


def _dtype(symbol: Symbol) -> np.dtype[Any]:
    assert symbol.type
    return numpy_type(raw(symbol.type))
