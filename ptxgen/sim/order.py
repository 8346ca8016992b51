"""What instructions tell of the order between threads. Without the sanitiser, nothing listens."""

from ptxgen.sim.storage import Array

CHANNELS = 30


def channel_of(key: int) -> int:
    """A copy that signals an mbarrier is ordered by that, and not by the thread that sent it."""
    return 1 + key % CHANNELS


class Order:
    """A table holds, under each key, what the threads that have released to it had done and seen."""

    def converge(self) -> None:
        """The active lanes of each warp have waited for each other."""

    def release(self, table: str, keys: Array, lanes: Array) -> None:
        """The lanes pass on all that they have done."""

    def commit(self, table: str, keys: Array, lanes: Array) -> None:
        """As `release`, and whoever acquires the keys also knows that the lanes' `tcgen05` operations have finished."""

    def acquire(self, table: str, keys: Array, lanes: Array) -> None:
        """The lanes learn what a table holds."""

    def forward(self, source: str, table: str, keys: Array) -> None:
        """One table learns what another holds."""

    def signal(self, table: str, key: int) -> None:
        """A key learns of the copies that have landed by its channel."""

    def fence(self, lanes: Array, beyond_cluster: bool) -> None:
        """Whoever reads a strong write that follows may rely on all that the lanes have done."""

    def poll(self, lanes: Array) -> None:
        """The lanes have made a strong read."""

    def join(self, table: str, keys: Array, lanes: Array) -> None:
        self.release(table, keys, lanes)
        self.acquire(table, keys, lanes)
