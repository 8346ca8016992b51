"""The interface through which instructions report how they order threads. Without the sanitiser it does nothing."""

from ptxgen.sim.storage import Array

CHANNELS = 30


def channel_of(key: int) -> int:
    """Return the channel of an mbarrier.

    A copy that signals the mbarrier is ordered by it, not by the issuing thread.
    """
    return 1 + key % CHANNELS


class Order:
    """Receives each synchronisation.

    A table holds, under each key, what the threads that released to it had done and seen.
    """

    def converge(self) -> None:
        """Note that the active lanes of each warp have waited for each other."""

    def release(self, table: str, keys: Array, lanes: Array) -> None:
        """Add all that the lanes have done and seen to a table, under their keys."""

    def commit(self, table: str, keys: Array, lanes: Array) -> None:
        """As `release`, and whoever acquires the keys also knows that the lanes' `tcgen05` operations have finished."""

    def acquire(self, table: str, keys: Array, lanes: Array) -> None:
        """Order the lanes after all that a table holds under their keys."""

    def forward(self, source: str, table: str, keys: Array) -> None:
        """Add what the table `source` holds under the keys to `table`."""

    def signal(self, table: str, key: int) -> None:
        """Add to a key of a table the copies that have landed through its channel."""

    def fence(self, lanes: Array, beyond_cluster: bool) -> None:
        """Note a fence: a thread that reads a later strong write of these lanes is ordered after all that they have
        done.
        """

    def poll(self, lanes: Array) -> None:
        """Note that the lanes have made a strong read, which orders them after the fences before the write that they
        saw.
        """

    def join(self, table: str, keys: Array, lanes: Array) -> None:
        self.release(table, keys, lanes)
        self.acquire(table, keys, lanes)
