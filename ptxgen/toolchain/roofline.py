"""A model of a GEMM's time, and the tiles and schedules that it ranks. `docs/gemm.md` gives its terms."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from attrs import evolve, frozen

from ptxgen.errors import InputError, TargetError
from ptxgen.formats.elements import ELEMENTS
from ptxgen.isa import chips
from ptxgen.isa.chips import Chip
from ptxgen.isa.targets import Target
from ptxgen.kernels.gemm.launch import Problem, Tiling
from ptxgen.kernels.gemm.options import Options
from ptxgen.kernels.gemm.plan import FEW_ROWS, Plan, plan_for
from ptxgen.kernels.gemm.schedule import BAND
from ptxgen.layout.nested import ceil_div
from ptxgen.tiles import wgmma

_FULL = 0.9
"""The part of the SMs with a block at which a chip counts as filled."""


@frozen
class Estimate:
    """Times are in microseconds."""

    peak: float
    """The operations that were asked for, at the peak rate."""
    wave_fill: float
    """The SMs' mean work, as a part of the busiest one's."""
    traffic: dict[str, float]
    """The bytes through "shared", "l2" and "memory"."""
    bounds: dict[str, float]
    """The time that each of those needs, and "tensor", on the busiest SM."""
    exposed: float
    """First loads, last stores and the adding of partial sums, where nothing else runs meanwhile."""

    @property
    def binds(self) -> str:
        return max(self.bounds, key=self.bounds.__getitem__)

    @property
    def total(self) -> float:
        longest = self.bounds[self.binds]
        return longest + chips.UNHIDDEN_PART * (sum(self.bounds.values()) - longest) + self.exposed


def _rate(plan: Plan, chip: Chip) -> float:
    """Operations in a microsecond."""
    element = plan.atom.elements["a"]
    narrow = chip.fp4_rate if element.bits == 4 and not plan.atom.in_bytes else chip.fp8_rate
    return 1e6 * (chip.half_rate if element.bits == 16 else chip.int8_rate if element.name == "s8" else narrow)


def estimate(launch: Tiling, chip: Chip) -> Estimate:
    plan, (m, n, depth, batches), options = launch.plan, launch.problem, launch.plan.options
    products, clocks, trips = 1 + options.gated, 1e3 * chip.gigahertz, launch.trips
    # The bytes of a row of A, and of every B, for each step along K.
    a, b = (kind.bits / 8 + (kind.inner_group and 1 / kind.inner_group) for kind in (plan.a, plan.b))
    b *= products
    result = plan.out_scheme.values.bits / 8 if plan.out_scheme else ELEMENTS[options.out_dtype].bits / 8

    whole, resident = launch.tiles - launch.split_tiles, min(launch.grid, chip.sms * plan.blocks)
    sharers, items = launch.sharers, ceil_div(whole, min(launch.grid, chip.sms))
    busiest, every = items * trips + ceil_div(sharers, chip.sms) * launch.share, launch.tiles * trips

    copied = (options.tile_m * a + options.tile_n * b) * plan.trip_k
    down, across = (options.tile_m // wgmma.ROWS, 1) if options.pipeline == "wgmma" else plan.warps
    shared = copied + (options.tile_m * a * across + options.tile_n * b * down) * plan.trip_k
    partial = 4 * options.tile_m * options.tile_n * products
    l2 = every * copied + batches * m * n * result + 2 * partial * (sharers + launch.split_tiles)

    # Where an operand does not stay in L2, B comes again for each band of tiles, and A for each wave.
    room, band = chip.l2_megabytes * 2**20, min(m, BAND * options.tile_m)
    waves_in_band = ceil_div(ceil_div(band, options.tile_m) * ceil_div(n, options.tile_n), resident)
    a_reads = 1 if band * a * depth <= room / 2 else waves_in_band
    b_reads = 1 if (band * a + n * b) * depth <= room else ceil_div(m, band)
    memory = batches * ((m * a * a_reads + n * b * b_reads) * depth + m * n * result)
    in_flight = min(resident, launch.busy_blocks) * (options.stages - 1) * copied * options.tile_k / plan.trip_k

    per_sm, per_trip = chips.SM_BYTES_PER_CLOCK * clocks, 2 * options.tile_m * options.tile_n * plan.trip_k * products
    bounds = {
        "tensor": busiest * per_trip / (_rate(plan, chip) / chip.sms),
        "shared": busiest * shared / (chips.SHARED_BYTES_PER_CLOCK * clocks),
        "l2": max(l2 / (chips.L2_BYTES_PER_CLOCK * clocks * chip.sms), busiest * copied / per_sm),
        "memory": memory / min(1e3 * chip.memory_gb_per_s, in_flight / chips.LATENCY_MICROSECONDS),
    }
    turns = 1 if resident > chip.sms else items + bool(sharers)
    exposed = chips.LATENCY_MICROSECONDS * (1 if plan.has_producer else turns)
    exposed += turns * options.tile_m * options.tile_n * result / per_sm
    if sharers:
        parts = ceil_div(trips, launch.share) + bool(trips % launch.share)
        exposed += chips.LATENCY_MICROSECONDS * (1 + parts / 4) + (1 + parts) * partial / per_sm
    peak = 2 * m * n * depth * batches * products / _rate(plan, chip)
    traffic = {"shared": every * shared, "l2": l2, "memory": memory}
    return Estimate(peak, every / (chip.sms * busiest), traffic, bounds, exposed)


@lru_cache(maxsize=1024)
def _plans(target: Target, options: Options, rows: int) -> list[Plan]:
    """Those with tiles of that many rows. A choice that the options make is kept."""
    found = []
    for columns in [options.tile_n] if options.tile_n else (256, 128, 64):
        with suppress(InputError, TargetError):
            found.append(plan_for(target, evolve(options, tile_m=rows, tile_n=columns)))  # type: ignore[arg-type]
    return found


def _schedules(plan: Plan, problem: Problem, chip: Chip, *, must_split: bool) -> Iterator[Tiling]:
    tiles, slots = Tiling.tiles_of(plan, problem), chip.sms * plan.blocks
    if not must_split:
        yield (whole := Tiling(plan, problem, min(tiles, slots)))
        if whole.trips == 1:
            return
    plan = plan_for(plan.target, evolve(plan.options, split=True))
    for grid in dict.fromkeys([slots, chip.sms, *(tiles * parts for parts in (2, 3, 4, 8) if tiles * parts < slots)]):
        if must_split or tiles % grid:
            yield Tiling(plan, problem, grid, tiles % grid)
        if tiles % grid and tiles > grid:  # With a whole wave more, no tile has over two parts.
            yield Tiling(plan, problem, grid, tiles % grid + grid)


def candidates(options: Options, problem: Problem, chip: Chip) -> list[Tiling]:
    """From the lowest modelled time up.

    With few rows a tile holds them all, so that each weight is read once, and launches that fill the chip come first.
    """
    target, options = (
        chip.target,
        options if problem.depth else evolve(options, pipeline="cp_async"),
    )  # No map is empty.
    plans = _plans(target, options, options.tile_m) if options.tile_m else []
    for rows in () if options.tile_m or problem.m > FEW_ROWS else (8, 16, 32, 64):
        plans = plans or (_plans(target, options, rows) if rows >= problem.m else [])
    if not (plans or options.tile_m):
        plans = [plan for rows in (128, 64) for plan in _plans(target, options, rows)]
    plans = plans or [plan_for(target, options)]  # Or it says why not.
    if not options.unroll:  # A longer trip must not add a step of zeros.
        shorter = (plan_for(target, evolve(plan.options, unroll=1)) for plan in plans)
        plans = [short if problem.depth % plan.trip_k else plan for plan, short in zip(plans, shorter, strict=True)]
    launches = (each for plan in plans for each in _schedules(plan, problem, chip, must_split=options.split))

    def rank(launch: Tiling) -> tuple[bool, float]:
        return problem.m <= FEW_ROWS and launch.busy_blocks < _FULL * chip.sms, estimate(launch, chip).total

    return sorted(launches, key=rank)
