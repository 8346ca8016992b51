"""What a kernel shares with the functions that it calls: the target, the PTX version and the module's variables."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from ptxgen.errors import TargetError
from ptxgen.ir import nodes
from ptxgen.isa.needs import Needs
from ptxgen.isa.targets import Target, Version


class Unit:
    def __init__(self, target: Target, pinned: Version | None = None) -> None:
        self.target = target
        self.version = pinned or target.ptx
        self._pinned = pinned
        self.variables: list[nodes.Variable] = []
        self.dynamic_shared = 0
        self.shared_at_launch = False
        """Whether the last dynamic shared array has no size, and takes what the launch gives."""
        self.dependent = False
        """Whether the kernel may start before the one ahead of it has ended."""
        self.tuning: dict[str, tuple[int, ...]] = {}
        """The launch bounds, by directive."""
        self.functions: list[nodes.Function] = []
        self.callees: dict[Hashable, Any] = {}
        self.fallbacks: dict[str, None] = {}
        self._counts: Counter[str] = Counter()
        self.need_version(target.name, target.ptx)

    def numbered(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def has(self, needs: Needs) -> bool:
        return needs.met_by(self.target) and not (self._pinned and self._pinned < needs.floors[self.target])

    def need(self, what: str, needs: Needs) -> None:
        self.need_version(what, needs.require(what, self.target))

    def need_version(self, what: str, version: Version) -> None:
        if self._pinned and self._pinned < version:
            raise TargetError(
                f"{what} needs .version {version} or later, not {self._pinned}.\n"
                f'Give @kernel ptx="{version}", or leave it out to get the lowest version that works.'
            )
        self.version = max(self.version, version)
