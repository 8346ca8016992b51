"""Warp specialisation: which warps of a block run which code, and with how many registers."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from ptxgen.builder.builder import Builder
from ptxgen.builder.emitter import Emitter
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import u32
from ptxgen.signatures import checked
from ptxgen.tiles.thread import WARPGROUP, declared_threads, uniform

_REGISTERS_PER_SM = 64 << 10
_FEWEST, _MOST, _UNIT = 24, 256, 8
"""The register counts that `setmaxnreg` takes."""
_SETMAXNREG = "setmaxnreg.inc.sync.aligned.u32"
_ENTERED: WeakKeyDictionary[Emitter, set[str]] = WeakKeyDictionary()
"""For each kernel that is being built, the roles that it has entered, through whichever `Roles`."""


def registers_at_launch(threads: int, blocks: int) -> int:
    """The registers that each thread starts with when `blocks` blocks of `threads` share an SM."""
    return min(_MOST - _UNIT, _REGISTERS_PER_SM // (blocks * threads) // _UNIT * _UNIT)


def default_budgets(producer: int, consumers: int, blocks: int) -> tuple[int, int] | None:
    """The registers of a producer thread and of a consumer thread; None if every thread has the maximum already."""
    each = registers_at_launch(producer + consumers, blocks)
    kept = 40 if consumers == 2 * producer else 32 if consumers > producer else _FEWEST
    gained = (each - kept) * producer // consumers // _UNIT * _UNIT
    return (kept, min(_MOST, each + gained)) if kept < each < _MOST - _UNIT else None


@checked(BuildError)
class Roles:
    """Divides a block into `consumers` threads, which come first, and `producer` threads after them.

    So `k.tid.x` numbers the consumers from 0, as `get_slice` expects. Each role is entered once, and its threads leave
    the kernel where its `with` block ends.

    When both roles are whole warpgroups, the producers hand registers to the consumers with `setmaxnreg`. `registers`
    gives the budget of a thread in each role, as `(producer, consumer)`; by default the consumers get all that the
    producers can spare. The kernel must then declare `min_blocks`, which fixes how many registers there are.
    """

    def __init__(
        self, k: Builder, *, producer: int = WARPGROUP, consumers: int, registers: tuple[int, int] | None = None
    ) -> None:
        if min(producer, consumers) < 1 or producer % WARP_SIZE or consumers % WARP_SIZE:
            raise BuildError(f"Each role is whole warps of {WARP_SIZE} threads, not {producer} and {consumers}.")
        if (block := declared_threads(k)) not in (None, needed := producer + consumers):
            raise BuildError(
                f"These roles are for {consumers} consumers and {producer} producer threads, but a block has {block} "
                f"along x; the block must be {needed}."
            )
        self._k, self._producer, self._consumers = k, producer, consumers
        self._entered = _ENTERED.setdefault(k._emitter, set())
        self._budgets = self._checked_budgets(registers)
        self._warp = uniform(k, k.tid.x // WARP_SIZE)

    def _checked_budgets(self, asked: tuple[int, int] | None) -> tuple[int, int] | None:
        k, producer, consumers = self._k, self._producer, self._consumers
        in_warpgroups = producer % WARPGROUP == consumers % WARPGROUP == 0
        if asked and not in_warpgroups:
            raise BuildError(f"Registers move between whole warpgroups of {WARPGROUP} threads; leave out `registers`.")
        (blocks,) = k._emitter.unit.tuning.get("minnctapersm", (0,))
        if not asked and not (
            in_warpgroups and k.has(_SETMAXNREG) and default_budgets(producer, consumers, blocks or 1)
        ):
            return None
        if not blocks:
            raise BuildError(
                "The roles share out the registers by how many blocks fit on an SM; "
                f"declare @kernel(block={producer + consumers}, min_blocks=1)."
            )
        if not asked:
            return default_budgets(producer, consumers, blocks)
        each, (kept, taken) = registers_at_launch(producer + consumers, blocks), asked
        if kept % _UNIT or taken % _UNIT or not _FEWEST <= kept <= each <= taken <= _MOST:
            raise BuildError(
                f"Register budgets are multiples of {_UNIT}: {_FEWEST} to {each} for the producer, and {each} to "
                f"{_MOST} for a consumer; not {kept} and {taken}."
            )
        if (total := kept * producer + taken * consumers) > (held := each * (producer + consumers)):
            raise BuildError(
                f"These budgets add up to {total} registers and the block has {held}, so the consumers would wait for "
                "ever; lower one of them."
            )
        return kept, taken

    @property
    def warpgroup(self) -> Reg[u32]:
        """The number of this thread's warpgroup in the block. The consumers' count from 0."""
        return self._warp // (WARPGROUP // WARP_SIZE)

    @property
    def _have_parted(self) -> bool:
        return bool(self._entered)

    def _enter(self, role: str) -> None:
        if role in self._entered:
            raise BuildError(f"The {role} have already left the kernel; put all their work in one `with` block.")
        self._entered.add(role)
        self._k.comment(f"The {role}")

    @contextmanager
    def producers(self) -> Iterator[Reg[u32]]:
        """Run the block in every producer thread. It gives the thread's number among them."""
        k = self._k
        self._enter("producers")
        with k.if_(self._warp >= self._consumers // WARP_SIZE):
            if self._budgets:
                k.setmaxnreg_dec(self._budgets[0])
            yield k.tid.x - self._consumers
            k.ret()

    @contextmanager
    def producer_warp(self, number: int) -> Iterator[None]:
        """Within `producers`, run the block in one of their warps, so that each warp can have a job of its own."""
        if not 0 <= number < (count := self._producer // WARP_SIZE):
            raise BuildError(f"The producers have the warps 0 to {count - 1}, not {number}.")
        with self._k.if_(self._warp == self._consumers // WARP_SIZE + number):
            yield

    @contextmanager
    def producer_thread(self, warp: int) -> Iterator[None]:
        """Within `producers`, run the block in a single thread of one of their warps, as TMA and `tcgen05` want."""
        with self.producer_warp(warp), self._k.if_(self._k.elect()[1]):
            yield

    @contextmanager
    def producer(self) -> Iterator[None]:
        """Run the block in a single producer thread, which is all that TMA needs. The other producers leave at once."""
        with self.producers(), self.producer_thread(0):
            yield

    @contextmanager
    def consumers(self) -> Iterator[None]:
        """Run the block in every consumer thread."""
        with self._k.if_(self._warp < self._consumers // WARP_SIZE):
            self._become_consumers()
            yield
            self._k.ret()

    def _become_consumers(self) -> None:
        self._enter("consumers")
        if self._budgets:
            self._k.setmaxnreg_inc(self._budgets[1])
