"""The targets that ptxas lists from sm_75 on, and their limits."""

import operator
import re
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from attrs import frozen

from ptxgen.errors import InputError, nearest, unknown
from ptxgen.isa.gpus import GPUS, capability_of

WARP_SIZE = 32
MAX_CLUSTER = 8
"""The largest cluster, in blocks, that every GPU with clusters can run."""

Dim3 = tuple[int, int, int]
Dims = int | Sequence[int]


class Version(NamedTuple):
    """A PTX ISA version."""

    major: int
    minor: int

    @classmethod
    def parse(cls, text: str) -> "Version":
        major, minor = text.split(".")
        return cls(int(major), int(minor))

    @property
    def cuda(self) -> tuple[int, int]:
        """The first release of CUDA whose driver compiles this version."""
        return self.major + 4, self.minor + (self.major == 8 and self.minor > 5) - 3 * (self.major == 6)

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


_LAST_MINORS = {6: 5, 7: 8, 8: 8, 9: 5}
VERSIONS = tuple(Version(major, minor) for major, last in _LAST_MINORS.items() for minor in range(last + 1))[3:]


def parse_version(text: str) -> Version:
    if text not in map(str, VERSIONS):
        raise unknown("PTX version", text, VERSIONS)
    return Version.parse(text)


@frozen(cache_hash=True)
class Target:
    """A PTX `.target`, such as sm_90a, with the limits of its GPUs.

    PTX for a plain target runs on later GPUs too, for an `f` target within its family, and for an `a` one on that chip.
    """

    sm: int
    suffix: str
    ptx: Version
    """The lowest `.version` that knows this target."""
    max_shared: int
    """The most shared memory of one block, static and dynamic together, in bytes."""
    threads_per_sm: int
    blocks_per_sm: int

    max_threads: ClassVar[int] = 1024
    max_block: ClassVar[Dim3] = (1024, 1024, 64)
    max_grid: ClassVar[Dim3] = (2**31 - 1, 65535, 65535)

    @property
    def name(self) -> str:
        """The name as PTX spells it, such as "sm_120a"."""
        return f"sm_{self.sm}{self.suffix}"

    @property
    def family(self) -> int:
        """The first compute capability of the target's family, such as 100 for sm_103."""
        return self.sm // 10 * 10

    @property
    def max_static_shared(self) -> int:
        """The most static shared memory of one block, in bytes."""
        return self.max_shared if self.suffix == "a" else 48 << 10

    @property
    def richness(self) -> tuple[int, int]:
        """A key to sort by: of two targets that run on one GPU, the greater can use more of its features."""
        return ("", "f", "a").index(self.suffix), self.sm

    def runs_on(self, gpu: "Target") -> bool:
        """Return whether PTX written for this target can be assembled for `gpu`."""
        if self.suffix == "a":
            return self == gpu
        return gpu.sm >= self.sm and (self.suffix == "" or gpu.family == self.family)

    def __str__(self) -> str:
        return self.name


# Compute capability: KiB of shared memory per block, threads and blocks per SM, the lowest PTX version of each suffix.
_CHIPS = {
    75: (64, 1024, 16, {"": "6.3"}),
    80: (163, 2048, 32, {"": "7.0"}),
    86: (99, 1536, 16, {"": "7.1"}),
    87: (163, 1536, 16, {"": "7.4"}),
    88: (99, 1536, 16, {"": "9.0"}),
    89: (99, 1536, 24, {"": "7.8"}),
    90: (227, 2048, 32, {"": "7.8", "a": "8.0"}),
    100: (227, 2048, 32, {"": "8.6", "a": "8.6", "f": "8.8"}),
    103: (227, 2048, 32, {"": "8.8", "a": "8.8", "f": "8.8"}),
    107: (227, 1024, 16, {"": "9.4", "a": "9.4", "f": "9.4"}),
    110: (227, 1536, 24, {"": "9.0", "a": "9.0", "f": "9.0"}),
    120: (99, 1536, 24, {"": "8.7", "a": "8.7", "f": "8.8"}),
    121: (99, 1536, 24, {"": "8.8", "a": "8.8", "f": "8.8"}),
}

TARGETS = tuple(
    Target(sm, suffix, Version.parse(ptx), shared << 10, threads, blocks)
    for sm, (shared, threads, blocks, versions) in _CHIPS.items()
    for suffix, ptx in versions.items()
)
_BY_NAME = {target.name: target for target in TARGETS}

DEFAULT_TARGET = _BY_NAME["sm_120a"]

# CUDA 12.8 and 12.9 called Thor sm_101. Each old name has its new one, and the lowest PTX version that knows it.
_RENAMED = {"sm_101": ("sm_110", "8.6"), "sm_101a": ("sm_110a", "8.6"), "sm_101f": ("sm_110f", "8.8")}
_BY_ANY_NAME = _BY_NAME | {old: _BY_NAME[new] for old, (new, _) in _RENAMED.items()}


def target_named(name: str) -> Target:
    """Return the target that a `.target` directive names, such as sm_90a or compute_90a."""
    if not (found := _BY_ANY_NAME.get(name.replace("compute_", "sm_"))):
        raise unknown("target", name, _BY_NAME)
    return found


def lowest_version(name: str, target: Target) -> Version:
    """Return the lowest `.version` in which `target` can be written as `name`, which may be its former name."""
    renamed = _RENAMED.get(name.replace("compute_", "sm_"))
    return Version.parse(renamed[1]) if renamed else target.ptx


def get_target(target: Target | str) -> Target:
    """Return the target for a name as people type it: sm_120a, SM120A, 12.0a, or a GPU such as "RTX 5090".

    A GPU stands for the richest target that it runs.
    """
    if isinstance(target, Target):
        return target
    typed = re.sub(r"[\s_-]", "", str(target).lower())
    number = re.fullmatch(r"(?:sm|compute)?(\d+)\.?(\d[af]?)", typed)
    found = _BY_ANY_NAME.get(f"sm_{number[1]}{number[2]}") if number else target_for_gpu(capability_of(typed) or 0)
    if found:
        return found
    guess = nearest(str(target), [*_BY_NAME, *GPUS])
    raise InputError(
        f"Unknown target {target!r}.{f' Did you mean {guess!r}?' if guess else ''}\n"
        f"Name a GPU, such as rtx5090 or h100, or choose from: {', '.join(_BY_NAME)}."
    )


def target_for_gpu(sm: int) -> Target | None:
    """Return the richest target that a GPU of this compute capability runs, even if it is newer than the table."""
    if exact := _BY_ANY_NAME.get(f"sm_{sm}a"):
        return exact
    usable = [t for t in TARGETS if t.sm <= sm and (t.suffix == "" or (t.suffix == "f" and t.sm // 10 == sm // 10))]
    return max(usable, key=lambda target: (target.sm, target.suffix), default=None)


def as_dim3(name: str, dims: Dims, least: int, most: Dim3) -> Dim3:
    try:
        sizes = [operator.index(size) for size in (dims if isinstance(dims, Sequence) else [dims])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3:
        raise InputError(f"A {name} is one to three whole numbers, not {dims!r}.")
    x, y, z = [*sizes, 1, 1][:3]
    if any(not least <= size <= limit for size, limit in zip((x, y, z), most, strict=True)):
        raise InputError(f"A {name} of {(x, y, z)} is out of range: each size runs from {least} up to {most}.")
    return x, y, z
