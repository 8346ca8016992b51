"""The launch bounds of a kernel, as the directives of its `.entry`, and its grid."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

from ptxgen.builder.unit import Unit
from ptxgen.errors import BuildError, InputError
from ptxgen.ir.grid import Grid, Sizes
from ptxgen.ir.program import Argument, ParamValue
from ptxgen.isa.needs import HOPPER
from ptxgen.isa.targets import MAX_CLUSTER, Dim3, Dims, as_dim3

_COUNTS = {
    "max_threads": ("maxntid", 1, 1024),
    "min_blocks": ("minnctapersm", 1, 32),
    "max_registers": ("maxnreg", 24, 255),
}


class Bounds(TypedDict, total=False):
    """The launch bounds that `@kernel` takes. Each may also be a function of the kernel's parameters."""

    block: Dims | Callable[..., Dims] | None
    """The number of threads that every block has, along up to three axes."""
    cluster: Dims | Callable[..., Dims] | None
    """The number of blocks that every cluster has, along up to three axes."""
    grid: Sizes | Callable[..., Sizes] | None
    """The default grid of a launch, as formulas over the integer arguments, such as "cdiv(n, 256)"."""
    max_threads: int | Callable[..., int] | None
    min_blocks: int | Callable[..., int] | None
    """How many blocks should fit on an SM, which limits the registers."""
    max_registers: int | Callable[..., int] | None
    dependent: bool | Callable[..., bool] | None
    """Whether, from sm_90, the kernel may start before the one ahead has ended. It must run `griddepcontrol.wait`."""


def _setting(value: object, params: Mapping[str, ParamValue]) -> Any:
    return value(**params) if callable(value) else value


def declared_grid(bounds: Bounds, params: Mapping[str, ParamValue], arguments: Iterable[Argument]) -> Grid | None:
    if (sizes := _setting(bounds.get("grid"), params)) is None:
        return None
    try:
        return Grid.parse(sizes, [argument.name for argument in arguments if argument.is_integer], params)
    except InputError as error:
        raise BuildError(error.message) from None


def directives(bounds: Bounds, params: Mapping[str, ParamValue], unit: Unit) -> dict[str, Any]:
    """Check the bounds, and return them as the values of `.reqntid` and the other directives of an `.entry`."""
    given = {name: _setting(value, params) for name, value in bounds.items() if name != "grid"}
    given = {name: value for name, value in given.items() if value is not None}
    unit.dependent = bool(given.get("dependent")) and unit.has(HOPPER)
    found: dict[str, tuple[int, ...]] = {}
    if "block" in given:
        found["reqntid"] = _dims("block", given["block"], unit.target.max_block, unit.target.max_threads, "threads")
    if "cluster" in given:
        unit.need("A cluster", HOPPER)
        found["reqnctapercluster"] = _dims("cluster", given["cluster"], (MAX_CLUSTER,) * 3, MAX_CLUSTER, "blocks")
    for name, (directive, least, most) in _COUNTS.items():
        if name in given:
            if not isinstance(given[name], numbers.Integral) or not least <= given[name] <= most:
                raise BuildError(f"{name} must be a whole number from {least} to {most}, not {given[name]!r}.")
            found[directive] = (int(given[name]),)
    if "block" in given and "max_threads" in given:
        raise BuildError("Give either block, which fixes the threads, or max_threads, which bounds them.")
    if "min_blocks" in given and "block" not in given and "max_threads" not in given:
        raise BuildError("min_blocks means nothing without the size of a block; give block or max_threads too.")
    return found


def _dims(name: str, dims: Dims, most: Dim3, limit: int, members: str) -> Dim3:
    sizes = as_dim3(name, dims, 1, most)
    if math.prod(sizes) > limit:
        raise BuildError(f"A {name} of {sizes} has {math.prod(sizes)} {members}; the limit is {limit}.")
    return sizes
