"""The launch records of attention and of filling its cache. Sizes past a kernel's limits are refused."""

from functools import lru_cache
from typing import Any

from attrs import evolve

from ptxgen.builder.kernel import Kernel
from ptxgen.formats.schemes import MAX_EXTENT
from ptxgen.isa.chips import Chip
from ptxgen.isa.table import exists_on
from ptxgen.kernels.attention import append, decode_plan, dense
from ptxgen.kernels.attention.decode import attention_decode
from ptxgen.kernels.attention.hopper import WGMMA, attention_prefill_wgmma
from ptxgen.kernels.attention.hopper_plan import Plan, tiles_of
from ptxgen.kernels.attention.options import SCALE_GROUP, Options
from ptxgen.kernels.attention.prefill import attention_prefill
from ptxgen.kernels.cast.tiling import power_above
from ptxgen.kernels.launch import Launch, unused
from ptxgen.kernels.llm import rope
from ptxgen.kernels.llm.limits import MAX_GRID_SIDE, MAX_POSITIONS, group_of, require_size
from ptxgen.layout.nested import ceil_div

_MOST_TOKENS = 2**21
_MOST_SPLITS, _LARGEST_CLUSTER = 64, 8
_MOST_DECODE_BLOCKS = 4096
_MOST_CLUSTER_BYTES = 2 << 20
"""Up to this size of one head's keys and values, a cluster's quicker join is taken to outweigh having more blocks."""
_FEW_ROWS = 64
_MANY_TOKENS = 1024
"""From here on, the tiles are many and long enough for the larger arrangements of `wgmma`."""
_cached = lru_cache(maxsize=1024)


def _require_sizes(tokens: int, sequences: int, capacity: int, rows: int) -> None:
    require_size("The cache's capacity", capacity, MAX_POSITIONS, 0)
    require_size("The batch", sequences, MAX_GRID_SIDE, 0)
    require_size("tokens", tokens, _MOST_TOKENS, 0)
    require_size("The number of rows", rows, MAX_EXTENT, 0)


def _arguments(options: Options, tokens: int, sequences: int, capacity: int) -> dict[str, Any]:
    all_tokens = tokens if options.queries == "packed" else tokens * sequences
    _require_sizes(tokens, sequences, capacity, max(all_tokens, tokens * options.group))
    sizes = {"sequences": sequences, "tokens": tokens, "capacity": capacity, "added": 0}
    return sizes | {"scale": options.head**-0.5} | unused("k_scale", "v_scale")


@_cached
def rope_cache(
    tokens: int,
    heads: int,
    kv_heads: int,
    head: int,
    capacity: int,
    batch: int = 1,
    dtype: str = "bf16",
    norm: bool = False,
) -> Launch:
    group_of(heads, kv_heads)
    _require_sizes(tokens, batch, capacity, batch * tokens)
    params = {"heads": heads, "kv_heads": kv_heads, "head": head, "dtype": dtype, "norm": norm}
    arguments = {"tokens": tokens, "stride": (heads + 2 * kv_heads) * head, "capacity": capacity, "eps": 0.0}
    arguments |= {} if norm else unused("q_weight", "k_weight")
    return Launch(rope.rope_cache, params, (ceil_div(tokens, rope.TOKENS), heads + 2 * kv_heads, batch), arguments)


@_cached
def paged_append(options: Options, tokens: int) -> Launch:
    arguments = {"tokens": require_size("tokens", tokens, MAX_EXTENT, 0), **unused("k_scale", "v_scale")}
    grid = tokens, ceil_div(options.kv_heads * options.head, SCALE_GROUP * append.THREADS)
    return Launch(append.paged_append, append.paged_append.params_of(options), grid, arguments)


def _splits(options: Options, sequences: int, capacity: int, chip: Chip) -> int:
    """As many blocks for each head as can all run at once. Unpacking takes a second block on each SM to hide it."""
    blocks = chip.sms * (1 + options.is_quantized)
    useful = power_above(max(1, ceil_div(capacity, decode_plan.least_keys(options))))
    return max(1, min(blocks // max(1, sequences * options.kv_heads), useful, _MOST_SPLITS))


def _decode(options: Options, splits: int, arguments: dict[str, Any], usual: int = 0) -> Launch:
    arguments = arguments | {"usual_splits": usual or splits}
    sources, size = arguments["sequences"] * options.kv_heads * (not options.splits), decode_plan.part_size(options)
    workspace = sources * splits * size, sources * decode_plan.COUNTERS
    grid = splits, options.kv_heads, arguments["sequences"]
    return Launch(attention_decode, attention_decode.params_of(options), grid, arguments, *workspace)


@_cached
def decode(options: Options, sequences: int, capacity: int, chip: Chip, tokens: int = 1) -> Launch:
    """Attention for the sequences that have one query. `tokens` counts all packed queries."""
    arguments, splits = _arguments(options, tokens, sequences, capacity), _splits(options, sequences, capacity, chip)
    found = [_decode(options, count, arguments) for count in (splits, 2 * splits)]
    if splits == 1:
        found[0] = _decode(evolve(options, splits=1), 1, arguments)
    elif exists_on("barrier.cluster.arrive", chip.target):
        cluster: Any = min(splits, _LARGEST_CLUSTER)
        is_first = splits == cluster or 2 * capacity * options.row_bytes <= _MOST_CLUSTER_BYTES
        found.insert(0 if is_first else 1, _decode(evolve(options, splits=cluster), cluster, arguments))
    # Lengths may differ widely, and the host does not know them.
    most = min(ceil_div(capacity, decode_plan.LONG_SHARE), _MOST_DECODE_BLOCKS // max(1, sequences * options.kv_heads))
    if sequences > 1 and (most := min(most, _MOST_SPLITS)) > splits:
        found.insert(0, _decode(options, most, arguments, splits))
    return Launch.best_of(found)


def _on_mma(options: Options, arguments: dict[str, Any]) -> Launch:
    rows, sequences = arguments["tokens"] * options.group, arguments["sequences"]
    grid = ceil_div(rows, options.tile_m) * options.kv_heads, sequences
    if options.queries == "packed" and rows:
        grid = (rows // options.tile_m + sequences + 1) * options.kv_heads, 1
    return Launch(attention_prefill, attention_prefill.params_of(options), grid, arguments)


def _on_wgmma(options: Options, arguments: dict[str, Any], chip: Chip) -> Launch:
    """The sections of heads are equal, and the keys and values of each fill no more than half of L2."""
    tokens, sequences, blocks = arguments["tokens"], arguments["sequences"], 1 + options.multicast
    sources, keys = options.kv_heads * sequences, arguments["capacity"]
    if options.queries == "packed":
        sources, keys = options.kv_heads, tokens
    fit = max(1, int(chip.l2_megabytes * 2**19) // (2 * keys * options.row_bytes))
    per_source, tiles = options.group // (Plan.of(options).pack * blocks), tiles_of(options, tokens, sequences)
    order = {"tiles": tiles, "section": ceil_div(sources, ceil_div(sources, fit)) * per_source}
    grid = (min(max(1, chip.sms // blocks), sources * per_source * tiles) * blocks,)
    params = attention_prefill_wgmma.params_of(options)
    return Launch(attention_prefill_wgmma, params, grid, arguments | order, counters=1)


def _arrangements(options: Options, tokens: int) -> list[Options]:
    """The ways to run on `wgmma`. The first follows FlashAttention-3's choices, where this kernel has them."""
    is_long, found = tokens >= _MANY_TOKENS, [options, evolve(options, overlap=False)][: 1 + Plan.of(options).overlap]
    if options.page_size:
        return found
    if options.head <= 64:
        is_first = is_long and not (options.causal or options.windowed)  # Taller tiles waste more at an edge.
        found.insert(0 if is_first else 1, evolve(options, tile_m=192, overlap=False))
    if options.group % 2 == 0:
        paired = [evolve(each, multicast=True) for each in found]
        found = paired + found if is_long and options.head >= 128 else found + paired
    return found


@_cached
def prefill(options: Options, tokens: int, sequences: int, capacity: int, chip: Chip) -> Launch:
    """Attention for `tokens` queries of each sequence, or that many packed ones in all."""
    arguments = _arguments(options, tokens, sequences, capacity)
    on_mma = _on_mma(evolve(options, tile_m=64 if tokens * options.group <= _FEW_ROWS else 128), arguments)
    rows = tokens * (options.group if options.page_size else 1)
    has_keys = sequences and capacity and not options.is_quantized and options.align == 16
    if rows <= _FEW_ROWS or not has_keys or not exists_on(WGMMA, chip.target):
        return on_mma
    return Launch.best_of([*(_on_wgmma(each, arguments, chip) for each in _arrangements(options, tokens)), on_mma])


def as_given(kernel: Kernel, options: Options, tokens: int, sequences: int, capacity: int, chip: Chip) -> Launch:
    """The launch of one of the attention kernels with these very options, whether or not they are the best."""
    arguments = _arguments(options, tokens, sequences, capacity)
    if kernel is attention_prefill:
        return _on_mma(options, arguments)
    if kernel is attention_prefill_wgmma:
        return _on_wgmma(options, arguments, chip)
    if kernel is dense.fmha_prefill:
        params = {name: getattr(options, name) for name in kernel.defaults if name != "ragged"}
        grid = options.heads, ceil_div(tokens, options.tile_m), sequences
        return Launch(kernel, params, grid, arguments | unused("counts"))
    general = _decode(options, options.splits or _splits(options, sequences, capacity, chip), arguments)
    return evolve(general, kernel=kernel, params={name: general.params[name] for name in kernel.defaults})
