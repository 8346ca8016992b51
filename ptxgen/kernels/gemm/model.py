"""A model of a GEMM's time, by which its candidates are ranked. `docs/gemm.md` gives its terms."""

from attrs import frozen

from ptxgen.isa import chips
from ptxgen.isa.chips import Chip
from ptxgen.kernels.gemm.tiling import Tiling, as_dense
from ptxgen.layout.nested import ceil_div


@frozen
class Estimate:
    """The modelled times of one launch, in microseconds."""

    peak: float
    """The time of the operations that were asked for, at the peak rate."""
    wave_fill: float
    """The SMs' mean work, as a part of the busiest one's."""
    traffic: dict[str, float]
    """The bytes through "shared", "l2" and "memory"."""
    bounds: dict[str, float]
    """The time that each of those needs on the busiest SM, and likewise "tensor" and any "arithmetic"."""
    exposed: float
    """The time of first loads, last stores and the adding of partial sums, while nothing else runs."""

    @property
    def binds(self) -> str:
        return max(self.bounds, key=self.bounds.__getitem__)

    @property
    def total(self) -> float:
        longest = self.bounds[self.binds]
        return longest + chips.UNHIDDEN_PART * (sum(self.bounds.values()) - longest) + self.exposed


def estimate(tiling: Tiling, chip: Chip) -> Estimate:
    plan, config = tiling.plan, tiling.plan.config
    m, n, depth, batches = as_dense(tiling.problem) if plan.operation.grouped else tiling.problem
    clocks, rate, iterations = 1e3 * chip.gigahertz, 1e6 * plan.rate(chip), tiling.iterations
    # The bytes of a row of A, and of every B, for each element along K; and those of a result.
    a, b = (kind.bits / 8 + (kind.inner_group and 1 / kind.inner_group) for kind in (plan.a, plan.b))
    b, result = b * plan.products, plan.out_bits / 8

    whole, resident = tiling.tiles - tiling.split_tiles, min(tiling.grid, chip.sms * plan.blocks)
    sharers, items = tiling.sharers, ceil_div(whole, min(tiling.grid, chip.sms))
    busiest, every = items * iterations + ceil_div(sharers, chip.sms) * tiling.share, tiling.tiles * iterations

    # The bytes of one iteration.
    of_a, of_b = config.tile_m * a * plan.iteration_k, config.tile_n * b * plan.iteration_k
    fetched = of_a / config.cluster_n + of_b / config.cluster_m
    of_b /= plan.b_parts
    shared = of_a * (1 + plan.operand_reads[0]) + of_b * (1 + plan.operand_reads[1])
    partial = 4 * config.tile_m * config.tile_n * plan.products
    l2 = every * fetched + batches * m * n * result + 2 * partial * (sharers + tiling.split_tiles)

    # Where an operand does not stay in L2, B comes again for each band of tiles, and A for each wave.
    room, band = chip.l2_megabytes * 2**20, min(m, plan.band * config.tile_m)
    waves_in_band = ceil_div(ceil_div(band, config.tile_m) * ceil_div(n, config.tile_n), resident)
    a_reads = 1 if band * a * depth <= room / 2 else waves_in_band
    b_reads = 1 if (band * a + n * b) * depth <= room else ceil_div(m, band)
    memory = batches * ((m * a * a_reads + n * b * b_reads) * depth + m * n * result)
    in_flight = min(resident, tiling.busy_blocks) * (config.stages - 1) * fetched * config.tile_k / plan.iteration_k

    per_sm, weights = chips.SM_BYTES_PER_CLOCK * clocks, config.tile_n * plan.iteration_k * plan.products
    bounds = {
        "tensor": busiest * 2 * config.tile_m * weights / (rate / chip.sms),
        "shared": busiest * shared / (chips.SHARED_BYTES_PER_CLOCK * clocks),
        "l2": max(l2 / (chip.l2_bytes_per_clock * clocks * chip.sms), busiest * (of_a + of_b) / per_sm),
        "memory": memory / min(1e3 * chip.memory_gb_per_s, in_flight / chips.LATENCY_MICROSECONDS),
    }
    unpacking = weights * plan.operand_reads[1] / chips.UNPACKED_PER_CLOCK if plan.unpacks else 0
    scaling = config.tile_m * weights / plan.run / chips.FMAS_PER_CLOCK if plan.run else 0
    if unpacking or scaling:
        bounds["arithmetic"] = busiest * (unpacking + scaling) / clocks

    turns, stored = 1 if resident > chip.sms else items + bool(sharers), config.tile_m * config.tile_n * result
    exposed = chips.LATENCY_MICROSECONDS * ((1 if plan.has_producer else turns) + (plan.cluster > 1) / 2)
    if config.store == "tma":  # Only the last tile's way to L2 is not hidden.
        exposed += (turns - 1) * stored / (chips.SHARED_BYTES_PER_CLOCK * clocks) + stored / per_sm
    else:
        exposed += turns * stored / (min(chips.SM_BYTES_PER_CLOCK, chip.l2_bytes_per_clock) * clocks)
    if sharers:
        parts = ceil_div(iterations, tiling.share) + bool(iterations % tiling.share)
        exposed += chips.LATENCY_MICROSECONDS * (1 + parts / 4) + (1 + parts) * partial / per_sm
        # Sharers are at different depths, so unless L2 holds all that the split tiles read, each fetches its own.
        rows = min(band, tiling.split_tiles * config.tile_m)
        columns = ceil_div(tiling.split_tiles * config.tile_m, rows) * config.tile_n
        if whole and (rows * a + columns * b) * depth > room / 2:
            fetching = tiling.split_tiles * iterations * fetched / (1e3 * chip.memory_gb_per_s)
            exposed += max(0, fetching - bounds["tensor"] * tiling.share / busiest)
    peak = 2 * m * n * depth * batches * plan.products / rate
    traffic = {"shared": every * shared, "l2": l2, "memory": memory}
    return Estimate(peak, every / (chip.sms * busiest), traffic, bounds, exposed)
