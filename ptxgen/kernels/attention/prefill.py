"""Attention for many queries, on `mma.sync` and `cp.async`."""

from attrs import evolve

from ptxgen.builder.bounds import Bounds
from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.ir.program import Argument
from ptxgen.isa.targets import WARP_SIZE, Target
from ptxgen.isa.types import f32, s32, u8, u32
from ptxgen.kernels import dependent
from ptxgen.kernels.attention import arguments
from ptxgen.kernels.attention.arguments import SHARED_PARAMS, AttentionKernel, Given
from ptxgen.kernels.attention.cache import CacheReader, CacheRing, Stored, ring_bytes, stage_layouts
from ptxgen.kernels.attention.masks import Visible, crosses, holds_not_finite, set_aside_not_finite
from ptxgen.kernels.attention.options import Options
from ptxgen.kernels.attention.rows import tile_layout
from ptxgen.kernels.attention.sequences import QueryRows, Sequence, find_tile
from ptxgen.kernels.attention.softmax import Softmax
from ptxgen.layout.nested import ceil_div
from ptxgen.tiles.copy import TiledCopy
from ptxgen.tiles.mma import TiledMma
from ptxgen.tiles.shared import SharedTile

_SLICE = 16
_BAND = 32
"""The keys whose scores are finished together, so that they can be weighed while the next are multiplied."""


def threads_of(options: Options) -> int:
    """A warp takes 16 rows, or 32 where small heads and no further options leave it the registers."""
    is_lean = not (options.page_size or options.is_quantized or options.windowed or options.capped)
    return 4 * WARP_SIZE if options.head <= 64 and is_lean and options.align == 16 else 2 * options.tile_m


def step_keys(options: Options, target: Target) -> int:
    """The keys of one step: as many as the registers and the target's shared memory have room for."""

    def room(keys: int) -> int:
        wide_rows = options.tile_m + 2 * keys * options.is_quantized
        return ring_bytes(options, keys) + tile_layout(options.dtype, wide_rows, options.head).nbytes + 1024

    return next(keys for keys in (64, 32, 16)[options.head > 128 :] if room(keys) <= target.max_shared or keys == 16)


def _unpack(k: Builder, stored: Stored, wide: SharedTile, threads: int) -> None:
    """Every warp multiplies by the whole tile, so the block unpacks it once and shares it."""
    share = TiledCopy.row_major(stored.codes.element, wide.shape, threads, 8).get_slice(k)
    stored.unpacked(share.load(stored.codes), wide.element.name).store(wide)


def attend(k: Builder, rows: QueryRows, top: Reg[u32]) -> None:
    """Compute and store the attention of `tile_m` rows from `top` on."""
    options, given, sequence, pack = rows.options, rows.given, rows.sequence, rows.pack
    head, dtype, tile_m, threads = options.head, options.dtype, options.tile_m, threads_of(options)
    step, atom, warps = step_keys(options, k.target), f"m16n8k16.{dtype}", (threads // WARP_SIZE, 1)
    band = min(_BAND, step)
    qk, pv = (TiledMma(atom, (tile_m, *sizes), warps).get_slice(k) for sizes in [(band, head), (head, _SLICE)])
    query_tile = SharedTile.allocate(k, tile_layout(dtype, tile_m, head))
    rows.fetch(top, query_tile, threads, k.tid.x)

    mask = sequence.mask(k, options, given)
    seen, seen_by_all = mask.spans(top // pack, (top + (tile_m - 1)) // pack)
    first = k.mov(s32, 0) if seen.first is None else seen.first
    end = k.selp(k.max(seen.end, 0), 0, top // pack < sequence.queries)
    layouts, source = stage_layouts(options, step), (sequence.number, rows.kv_head)
    reader = CacheReader(k, options, given, layouts, (threads, k.tid.x), source, end.view(u32))
    memory = k.shared(u8, ring_bytes(options, step), align=128, dynamic=True)
    ring = CacheRing(k, reader, layouts, memory, first.view(u32), step)
    unpacked = [SharedTile.allocate(k, tile_layout(dtype, step, head)) for _ in "kv" * options.is_quantized]
    zeros = qk.full(qk.tiled.c.repeated((tile_m, step)), f32, 0)
    softmax, output = Softmax(options, given, zeros), pv.zeros()
    k.cp_async_wait_group(1)
    k.bar_sync()
    held = qk.load(qk.tiled.a, query_tile) if qk.tiled.counts[0] == 1 and head <= 128 else None

    with k.for_(first, end, step) as start:

        def visible() -> Visible:
            return [mask.span((top + row) // pack).counted_from(start) for row, _ in softmax.offsets.coordinates()]

        keys, values = unpacked or (stored.codes for stored in ring.tiles)
        if unpacked:
            for stored, wide in zip(ring.tiles, unpacked, strict=True):
                _unpack(k, stored, wide, threads)
            k.bar_sync()
        queries, is_edge = held or qk.load(qk.tiled.a, query_tile), crosses(seen_by_all, start, step)
        bands = (qk.product(queries, qk.load(qk.tiled.b, keys[at : at + band])) for at in range(0, step, band))
        scores = evolve(zeros, registers=tuple(score for each in bands for score in each.registers))
        probabilities = softmax.probabilities(scores, is_edge, visible, lambda factors: output.set(output * factors))
        if mask.differs_by_row:
            with k.if_(is_edge), k.if_(k.bar_red("or", 0, holds_not_finite(k, values, threads, k.tid.x))):
                set_aside_not_finite(values, output, visible(), threads, k.tid.x, k.bar_sync)
        k.comment("Add up the values")
        for at in range(0, step, _SLICE):
            part = pv.load(pv.tiled.b, values[at : at + _SLICE].T)
            pv.accumulate(output, probabilities[:, at : at + _SLICE].retile(pv.tiled.a), part)
        k.cp_async_wait_group(0)
        k.bar_sync()
        ring.refill()
    k.cp_async_wait_group(0)
    rows.store(top, output, softmax)


def _prefill(k: Builder, options: Options, given: Given) -> None:
    """Flash attention on `mma.sync` for many queries of each sequence, with a contiguous or a paged cache."""
    dependent.wait_for_inputs(k)
    # The last rows see the most keys, so their blocks go first.
    tile, kv_head = (k.nctaid.x - 1 - k.ctaid.x) // options.kv_heads, k.ctaid.x % options.kv_heads
    number = k.ctaid.y
    if options.queries == "packed":
        number, tile = find_tile(k, given, tile, options.group, options.tile_m)
    sequence = Sequence.of(k, options, given, number)
    k.ret(when=tile >= ceil_div(sequence.slots * options.group, options.tile_m))
    if options.skip_decode:
        k.ret(when=(sequence.queries == 1) & (number < given["sequences"]))
    attend(k, QueryRows(k, options, given, sequence, kv_head * options.group, options.group), tile * options.tile_m)


def _declare(options: Options) -> tuple[list[Argument], Bounds]:
    rows = f"{options.fixed_tokens or 'tokens'} * {options.group}"
    grid = f"cdiv({rows}, tile_m) * kv_heads", "sequences"
    if options.queries == "packed":
        grid = f"({rows} // tile_m + sequences + 1) * kv_heads", "1"
    given = arguments.sequence_arguments(options) + arguments.query_arguments(options)
    return given + arguments.cache_arguments(options), Bounds(block=threads_of(options), min_blocks=1, grid=grid)


attention_prefill = AttentionKernel(
    "attention_prefill",
    _prefill,
    [*SHARED_PARAMS, "causal", "tile_m", "skip_decode", "fixed_tokens", "fixed_keys"],
    _declare,
)
