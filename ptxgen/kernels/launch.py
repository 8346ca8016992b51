"""The launch record: everything about one launch of a library kernel that follows from shapes and types."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from attrs import evolve, field, frozen

from ptxgen.builder.kernel import Kernel
from ptxgen.ir.program import Program
from ptxgen.isa.targets import Target


class Boxes(NamedTuple):
    """How a tensor map reads the bytes of the argument named `source`: as a matrix of `shape`, a `box` at a time."""

    source: str
    dtype: str
    shape: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int


@frozen(eq=False)
class Launch:
    """A kernel with its parameters, grid and workspace, for one problem. `ptxgen.ops.launching` runs it.

    Arguments go by the names that the kernel gives them. The record holds those that the problem fixes, and whoever
    runs it adds the arrays. Records compare by identity, so a function that makes them should cache them.
    """

    kernel: Kernel
    params: Mapping[str, Any]
    grid: tuple[int, ...]
    arguments: Mapping[str, Any] = field(factory=dict)
    """Sizes, defaults that a caller may replace, and `NULL` for each pointer that this build may do without."""
    partials: int = 0
    """The number of f32 in the workspace argument `partials`, whose contents on entry are unspecified."""
    counters: int = 0
    """The number of u32 in the workspace argument `counters`. They are zero on entry, and the kernel leaves them so."""
    maps: Mapping[str, Boxes] = field(factory=dict)
    """The tensor maps to encode, by the names of their arguments."""
    alternatives: tuple["Launch", ...] = ()
    """Other launches that compute the same result from the same arrays, for tuning, the most promising first."""

    def __attrs_post_init__(self) -> None:
        self.kernel._bind(self.params)

    @staticmethod
    def best_of(launches: Sequence["Launch"]) -> "Launch":
        """The first of `launches`, with the others as its alternatives."""
        return evolve(launches[0], alternatives=tuple(launches[1:]))

    @property
    def candidates(self) -> tuple["Launch", ...]:
        """This launch and then its alternatives."""
        return self, *self.alternatives

    def build(self, target: Target | str) -> Program:
        return self.kernel.build(target, **self.params)

    def __str__(self) -> str:
        """Text that tells it from any other candidate, and is the same in every process."""
        params, arguments = (", ".join(f"{k}={v}" for k, v in x.items()) for x in (self.params, self.arguments))
        return f"{self.kernel.name}({params}) on a grid of {self.grid} with {arguments}"


NULL = 0
"""The value of a pointer argument that the kernel does not use."""


def unused(*names: str) -> dict[str, int]:
    """Null pointers for the named arguments."""
    return dict.fromkeys(names, NULL)


def buffer_names(name: str) -> tuple[str, str, str]:
    """The arguments that take a tensor's data, its scales and its tensor scale."""
    return name, f"{name}_scales", f"{name}_tensor_scale"
