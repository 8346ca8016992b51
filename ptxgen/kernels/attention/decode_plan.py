"""The sizes of the decode kernel."""

from ptxgen.errors import InputError
from ptxgen.kernels.attention.cache import STAGES, ring_bytes
from ptxgen.kernels.attention.options import Options
from ptxgen.layout.nested import ceil_div

MAX_GROUP = 16
COUNTERS = 4
"""For each sequence and head of keys: one for each warp that a block may have."""
TAIL = 4
"""A row of a part has its output, and then room for its offset and total. That also keeps rows on different banks."""
LONG_SHARE = 4096
"""The keys that one block takes before a sequence calls on more blocks than its fair share of the chip."""

_USUAL_SPLITS = 16


def warps_of(options: Options) -> int:
    """Four, unless their rings would not fit in the shared memory of the smallest target."""
    return 4 if options.row_bytes < 384 else 2


def warp_keys(options: Options) -> int:
    """The keys that a warp takes at a step: about 4 KiB of them."""
    return 32 if options.row_bytes <= 128 else 16


def step_keys(options: Options) -> int:
    return warps_of(options) * warp_keys(options)


def least_keys(options: Options) -> int:
    """The fewest keys that are worth a block, which asks for that many at once."""
    return STAGES * step_keys(options)


def part_size(options: Options) -> int:
    """The number of f32 that a block leaves in `partials`."""
    if options.group > MAX_GROUP:
        raise InputError(f"Decode takes up to {MAX_GROUP} heads for each of keys, not {options.group}; use prefill.")
    return options.group * (options.head + TAIL)


def query_rows(options: Options) -> int:
    return 8 * ceil_div(options.group, 8)


def warp_bytes(options: Options) -> int:
    """A warp's shared memory, which holds its ring and in the end its part."""
    size = max(ring_bytes(options, warp_keys(options)), 4 * query_rows(options) * (options.head + TAIL))
    return size + -size % 128


def usual_grid(options: Options) -> tuple[str, str]:
    splits = options.splits or f"max(1, min(cdiv(capacity, {least_keys(options)}), {_USUAL_SPLITS}))"
    return str(splits), "kv_heads"
