"""What every main loop has in common: a plan of its tiles, stages and threads, and the interface to emit it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

from attrs import evolve, frozen

from ptxgen.builder.builder import Builder
from ptxgen.errors import InputError, TargetError
from ptxgen.formats.elements import ELEMENTS
from ptxgen.formats.names import FLOAT_NAMES
from ptxgen.formats.schemes import MAX_EXTENT, Scheme
from ptxgen.isa.chips import Chip
from ptxgen.isa.table import exists_on
from ptxgen.isa.targets import Target
from ptxgen.kernels.gemm.kinds import LONGEST_RUN, Kind, kind_of, named_scheme
from ptxgen.kernels.gemm.options import Config, Operation, parameters_of
from ptxgen.kernels.quantized_store import require_local
from ptxgen.layout.nested import ceil_div
from ptxgen.layout.scales import ATOM_COLUMNS
from ptxgen.tiles.atoms import MmaAtom
from ptxgen.tiles.pipeline import Pipeline
from ptxgen.tiles.ring import Ring
from ptxgen.tiles.scales import BlockScales
from ptxgen.tiles.scheduler import BAND
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.thread import WARPGROUP

FP8 = {"e4m3", "e5m2"}
FEW_ROWS = 32
"""A tile of up to this many rows of A is bound by reading B."""
MAX_WIDTH = 2**28
"""The limit of N and K, so that the bytes of a row fit in an s32."""
_RESERVED = 1024
"""The shared memory that the driver takes for each block."""

_panels = lru_cache(maxsize=1024)(SharedLayout.panels)


class Problem(NamedTuple):
    """The sizes of a GEMM. In a grouped one, `m` counts the rows of all groups, and `batches` the groups."""

    m: int
    n: int
    depth: int
    batches: int = 1

    def checked(self, *, grouped: bool = False) -> "Problem":
        """Return the problem, or refuse it if it is past the kernel's limits."""
        m = self.m + 16 * self.batches if grouped else self.m * self.batches
        down = ceil_div(m, 8) if grouped else ceil_div(self.m, 8) * self.batches
        most = max(m, self.n * self.batches, down * ceil_div(self.n, 32))
        if most > MAX_EXTENT - 256 or max(self.n, self.depth) > MAX_WIDTH:
            raise InputError(
                f"{self.batches} products of {self.m}x{self.n}x{self.depth} are past the limits of 2^28 for N and K, "
                "2^31 rows in all and 2^39 results; split them."
            )
        return self


def native_atom(a: Kind, b: Kind, target: Target) -> str | None:
    """Name the `mma.sync` that takes both operands as they are stored, whether or not the target has it."""
    names = a.element.name, b.element.name
    if a.inner_group and b.inner_group:
        scales = {(kind.inner_group, kind.scale.name) for kind in (a, b)}
        if names == ("e2m1", "e2m1") and scales in ({(16, "ue4m3")}, {(32, "ue8m0")}):
            return "m16n8k64.e2m1.4X.ue4m3" if a.inner_group == 16 else "m16n8k64.e2m1.mxf4"
        return (
            "m16n8k32.{}.{}.mxf8f6f4".format(*names)
            if scales == {(32, "ue8m0")} and all(kind.element.ptx.kind == "float" for kind in (a, b))
            else None
        )
    if a.is_half and names[0] == names[1]:
        return f"m16n8k16.{names[0]}"
    if a.inner_group or b.inner_group or 16 in (a.outer_group, b.outer_group):
        return None
    if set(names) <= FP8:
        scaled = "m16n8k32.{}.{}.mxf8f6f4".format(*names)  # With unit scales, it is reported to run twice as fast.
        return scaled if exists_on(MmaAtom(scaled).spelling, target) else "m16n8k32.{}.{}".format(*names)
    return "m16n8k32.s8" if names == ("s8", "s8") else None


@frozen(slots=False)
class Plan(ABC):
    """A GEMM's main loop on one family of MMA instructions, for one operation, configuration and target.

    A subclass owns its family's limits, its default choices, its candidates for tuning and its code. `families.py`
    lists them. The schedule, the operands' scales and the epilogue are shared.
    """

    target: Target
    operation: Operation
    config: Config

    @classmethod
    @abstractmethod
    def offers(cls, target: Target, operation: Operation, problem: Problem, chip: Chip) -> Iterator[Config]:
        """Yield the configurations worth ranking for a problem. Those that `completed` refuses are dropped.

        For a grouped GEMM, `problem` is a dense one of the same size.
        """

    @abstractmethod
    def is_asked_for(self) -> bool:
        """Return whether this family is the one that `config.pipeline` means for these operands."""

    @abstractmethod
    def completed(self) -> Self:
        """Return the plan with every open choice made, or raise the reason why it cannot be built."""

    @abstractmethod
    def emit(self, k: Builder, given: Mapping[str, Any]) -> None:
        """Write the kernel's body. `given` holds its arguments by name."""

    @property
    @abstractmethod
    def threads(self) -> int:
        """The number of threads that hold accumulators, without any producer."""

    @property
    @abstractmethod
    def has_narrow_adder(self) -> bool:
        """Whether the MMA keeps fewer bits of a sum than f32 has."""

    @property
    @abstractmethod
    def operand_reads(self) -> tuple[int, int]:
        """For the speed model: how often each element of A, and of B, is read from a stage."""

    @abstractmethod
    def rate(self, chip: Chip) -> float:
        """For the speed model: return the peak rate of this family's MMAs, in 10^12 operations a second."""

    def but(self, **changes: Any) -> Self:
        """Return the plan with some choices of its configuration changed."""
        return evolve(self, config=evolve(self.config, **changes))

    @cached_property
    def params(self) -> dict[str, Any]:
        """The parameters that build this plan."""
        return parameters_of(self.operation, self.config)

    @cached_property
    def a(self) -> Kind:
        return kind_of(self.operation.a)

    @cached_property
    def b(self) -> Kind:
        return kind_of(self.operation.b)

    @cached_property
    def out_scheme(self) -> Scheme | None:
        text = self.operation.out_dtype
        return None if text in FLOAT_NAMES else require_local(named_scheme(text, "out_dtype", FLOAT_NAMES))

    @property
    def out_group(self) -> int:
        """The number of results that share a scale; 0 for results that are floats."""
        return (self.out_scheme and self.out_scheme.granularity[1]) or 0

    @property
    def out_bits(self) -> int:
        return self.out_scheme.values.bits if self.out_scheme else ELEMENTS[self.operation.out_dtype].bits

    @cached_property
    def unpacks(self) -> bool:
        """Whether B is widened to A's 16 bits in registers."""
        return self.a.is_half and not self.b.is_half

    @property
    def products(self) -> int:
        """The number of accumulators for each result: two in a gated product."""
        return 1 + self.operation.gated

    @cached_property
    def run(self) -> int:
        """How much of K is summed in an accumulator of its own and then added to the total; 0 for all of K.

        Outer scales that change along K need that, and so does a narrow adder.
        """
        groups = [kind.outer_group for kind in (self.a, self.b) if kind.outer_group]
        is_coarse = self.has_narrow_adder and not self.operation.fast_sums
        return math.gcd(LONGEST_RUN, *groups) if groups or is_coarse else 0

    @property
    def iteration_k(self) -> int:
        """The depth of one iteration of the main loop, which holds whole stages, runs and words of scales."""
        steps = self.config.unroll * self.config.tile_k
        return max(steps, self.run, *(kind.inner_group * ATOM_COLUMNS for kind in (self.a, self.b)))

    @property
    def has_producer(self) -> bool:
        """Whether a warpgroup of its own fills the stages, by TMA."""
        return self.config.pipeline != "cp_async"

    @property
    def block(self) -> int:
        """The number of threads in a block."""
        return self.threads + WARPGROUP * self.has_producer

    @property
    def cluster(self) -> int:
        """The number of blocks in a cluster."""
        return self.config.cluster_m * self.config.cluster_n

    @property
    def b_parts(self) -> int:
        """The number of blocks that each hold only a part of B's tile, which their MMAs read together."""
        return 1

    @property
    def can_split(self) -> bool:
        """Whether blocks can share a tile along K."""
        return self.cluster == 1 and not self.operation.grouped

    @property
    def band(self) -> int:
        """Tiles are numbered down bands of this many rows of tiles."""
        return BAND

    @property
    def starts_early(self) -> bool:
        """Whether a group's tiles start at multiples of `tile_m` above its first row, as A's scales then require."""
        rows_of_a_scale = (self.a.outer and self.a.outer[0]) or 1
        return self.operation.grouped and bool(self.a.inner_group or rows_of_a_scale > 1)

    def is_multicast(self, name: str) -> bool:
        """Return whether the blocks of a cluster each fetch a part of the stage's tile of that name, for them all."""
        return name in self.operands and (self.config.cluster_n if name == "a" else self.config.cluster_m) > 1

    def scales_of(self, operand: str) -> BlockScales:
        """Return an operand's inner scales in a stage."""
        kind, rows = self.operands[operand]
        return BlockScales(kind.scale, (rows, ceil_div(self.config.tile_k, kind.inner_group)))

    @cached_property
    def operands(self) -> dict[str, tuple[Kind, int]]:
        """Each operand's kind and its rows in a tile, by its argument's name. `up` is a gated product's second B."""
        weights = dict.fromkeys(["b", "up"][: self.products], (self.b, self.config.tile_n))
        return {"a": (self.a, self.config.tile_m), **weights}

    def layout_of(self, kind: Kind, rows: int) -> SharedLayout:
        """Return the layout of an operand's elements in a stage."""
        return _panels(kind.element, (rows, self.config.tile_k))

    @cached_property
    def stage(self) -> dict[str, SharedLayout]:
        """The tiles of a stage, by the name of the argument that each is copied from."""
        found = {}
        for name, (kind, rows) in self.operands.items():
            found[name] = self.layout_of(kind, rows if name == "a" else rows // self.b_parts)
            if kind.inner_group:
                found[f"{name}_scales"] = self.scales_of(name).layout
        return found

    @cached_property
    def stage_bytes(self) -> int:
        layouts = [*self.stage.values()]
        return Ring.shared_bytes(layouts, 1) if self.has_producer else Pipeline.stage_bytes(layouts)

    @property
    def best_store(self) -> str:
        """For a main loop that has a TMA store: "tma" where that can write this result, and else "direct"."""
        return "tma" if self.out_bits == 16 and self.operation.align >= 8 else "direct"

    def require_store(self) -> None:
        """Refuse a TMA store of a result that it cannot write."""
        if self.config.store == "tma" != self.best_store:
            raise InputError('TMA stores results of 16 bits, where align is 8 or more; use store="direct".')

    @property
    def out_piece(self) -> SharedLayout:
        """With `store="tma"`, the layout of one box of the result."""
        raise InputError(f'A GEMM fed by {self.config.pipeline} stores from its registers; use store="auto".')

    @property
    def least_store_bytes(self) -> int:
        """The shared memory that the epilogue cannot do without."""
        return 0

    @cached_property
    def blocks(self) -> int:
        """How many blocks share an SM. Two of four warps each hide each other's first loads and last stores."""
        needed = max(2, self.config.stages) * self.stage_bytes + self.least_store_bytes + _RESERVED
        return 2 if self.threads <= WARPGROUP and 2 * needed <= self.target.max_shared + _RESERVED else 1

    @property
    def shared_room(self) -> int:
        """The shared memory that each block may take."""
        return (self.target.max_shared + _RESERVED) // self.blocks - _RESERVED

    @property
    def fitting_stages(self) -> int:
        """The most stages that a block has room for."""
        return (self.shared_room - self.least_store_bytes) // self.stage_bytes

    def with_stages(self, most: int) -> Self:
        """Return the plan with up to `most` stages, if that choice is open. Refuse a plan that does not fit."""
        plan = self.but(stages=self.config.stages or max(2, min(most, self.fitting_stages)))
        if (size := plan.config.stages * self.stage_bytes + self.least_store_bytes) > self.target.max_shared:
            raise TargetError(
                f"This makes {size} bytes of shared memory, and a block on {self.target} has {self.target.max_shared}; "
                "use smaller tiles or fewer stages."
            )
        return plan

    def no_tile(self) -> InputError:
        """Return the error for a tile that this family cannot share among its threads."""
        tile = f"{self.config.tile_m}x{self.config.tile_n}"
        return InputError(f"This GEMM has no tile of {tile}: its warps' shares would not fit; use 0 for either side.")

    def require_exact_unpacking(self) -> None:
        """Refuse inner scales whose products with the codes overflow A's type."""
        if self.unpacks and (self.a.element.name, self.b.inner_group and self.b.scale.name) == ("f16", "ue8m0"):
            raise InputError(f'The values of {self.b.text} do not fit f16; give it ",layout=plain", or make A bf16.')
