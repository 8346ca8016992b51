"""The GEMV's launch records for a product, best first. The order follows from counts, and is not measured."""

from functools import lru_cache

from attrs import asdict, evolve

from ptxgen.ir.grid import Grid
from ptxgen.isa.chips import Chip
from ptxgen.isa.table import exists_on
from ptxgen.kernels.gemm.kinds import HALVES, kind_of
from ptxgen.kernels.gemv.kernel import MMA, gemv
from ptxgen.kernels.gemv.plan import MAX_ROWS, MAX_TILES, STEP_BYTES, TILE_ROWS, Options, Plan, refusal
from ptxgen.kernels.launch import Launch
from ptxgen.kernels.product import Product
from ptxgen.layout.nested import ceil_div

OF_PRODUCT = "a", "b", "depth", "out_dtype", "bias", "activation", "gated", "residual", "norm"
"""The kernel's parameters that are fields of a `Product`."""

_RESERVED_BYTES = 1024
"""The shared memory that the driver takes for each block."""
_LARGE_SM_BYTES = 128 << 10
_LEAST_STAGES = 3
_ENOUGH_SMS = 0.7
"""Assumed: the part of the SMs that can unpack 4-bit weights as fast as memory delivers them."""
_SM_BYTES_PER_CLOCK = 32
"""Assumed: the most weights that one SM can take in."""
_JOIN_MICROSECONDS = 3
"""Assumed: the cost of adding up partial sums through global memory."""
_SHAPES = (8, 4, 1), (8, 3, 2), (16, 2, 1), (4, 4, 4)
"""The candidates: the most warps, the stages, and the blocks for each SM that the tiles are dealt to.

16 warps have too few registers for more than 8 rows.
"""


def _first_plan(product: Product, chip: Chip, indexed: bool) -> Plan | None:
    """Return a plan with no tuning choices made, or None if the GEMV cannot compute the product."""
    fits = product.m <= MAX_ROWS and product.batches <= chip.target.max_grid[1] and exists_on(MMA, chip.target)
    if not fits or product.grouped or product.a not in HALVES or product.out_dtype not in (*HALVES, "f32"):
        return None
    fields = {name: getattr(product, name) for name in OF_PRODUCT}
    fields |= {"rows": max(2, 1 << (product.m - 1).bit_length()), "indexed": indexed}
    plan = Plan(Options(**fields), kind_of(product.b))
    return None if refusal(plan) else _with(plan, ragged=product.n % plan.whole_rows != 0)


def _with(plan: Plan, **changes: object) -> Plan:
    return Plan(evolve(plan.options, **changes), plan.kind)  # type: ignore[arg-type]


def _tuned(plan: Plan, product: Product, chip: Chip, most_warps: int, stages: int, blocks_per_sm: int) -> Plan | None:
    """Deal the tiles out evenly, in the fewest waves whose blocks fit in shared memory.

    Where kernels can overlap, a block leaves half of a large SM to the next one, if its registers allow that.
    """
    steps = ceil_div(plan.row_bytes, STEP_BYTES)
    plan = _with(plan, warps=2 * ceil_div(steps, 2 * ceil_div(steps, most_warps)))
    whole = chip.target.max_shared + _RESERVED_BYTES
    is_shared = exists_on("griddepcontrol.wait", chip.target) and whole > _LARGE_SM_BYTES
    room = whole // max(blocks_per_sm, plan.blocks if is_shared else 1) - _RESERVED_BYTES
    tiles = ceil_div(product.n, plan.whole_rows) * plan.whole_rows // TILE_ROWS
    slots = max(1, chip.sms * blocks_per_sm // product.batches)
    for waves in range(ceil_div(tiles, slots * MAX_TILES), ceil_div(tiles, slots) + 1):
        plan = _with(plan, tiles=ceil_div(tiles, slots * waves))
        most = min(stages, max(2, plan.passes * plan.options.tiles * len(plan.matrices)))
        for count in range(most, min(most, _LEAST_STAGES) - 1, -1):
            if (found := _with(plan, stages=count)).shared_bytes <= room:
                return found
    return None


def plans_for(product: Product, chip: Chip, *, indexed: bool) -> list[Plan]:
    """Return the plans that can compute a product, best first."""
    first = _first_plan(product, chip, indexed)
    plans = (_tuned(first, product, chip, *shape) for shape in _SHAPES if first and shape[0] * first.halves <= 16)

    def leaves_sms_idle(plan: Plan) -> bool:
        tiles = plan.options.tiles
        return tiles > 1 and product.batches * ceil_div(product.n, TILE_ROWS * tiles) < _ENOUGH_SMS * chip.sms

    return sorted(dict.fromkeys(filter(None, plans)), key=leaves_sms_idle)


def launch_of(plan: Plan, product: Product, **more: int) -> Launch:
    """Return the launch record of a plan. `more` holds the sizes of an indexed launch."""
    sizes = {"m": product.m, "n": product.n, "batches": product.batches, **more}
    strides = {"b_scale_stride": product.b_scale_stride, "up_scale_stride": product.up_scale_stride}
    grid = tuple(Grid.parse(plan.grid, sizes, {}).evaluate(sizes))
    return Launch(gemv, asdict(plan.options), grid, sizes | strides | {"alpha": 1.0})


def _needs_split(plan: Plan, product: Product, chip: Chip) -> bool:
    """Return whether there are so few tiles, and such long ones, that sharing K among blocks would pay."""
    row_bytes = plan.row_bytes * len(plan.matrices)
    one_block = min(product.n, TILE_ROWS) * row_bytes / (_SM_BYTES_PER_CLOCK * chip.gigahertz * 1e3)
    return one_block > product.batches * product.n * row_bytes / (chip.memory_gb_per_s * 1e3) + _JOIN_MICROSECONDS


def gemv_launches(product: Product, chip: Chip) -> list[Launch]:
    """Return the GEMV's candidates for a product, or none where it does not apply or the GEMM's stream-K is needed."""
    plans = plans_for(product, chip, indexed=False)
    return [launch_of(plan, product) for plan in plans if not _needs_split(plan, product, chip)]


@lru_cache(maxsize=1024)
def indexed_launch(product: Product, chip: Chip, *, experts: int, repeat: int = 1) -> Launch | None:
    """Return the launch in which batch i is `a[i // repeat] @ b[index[i]].T`, or None if the GEMV does not apply.

    `b`, `up` and `bias` are stacks of `experts`. A batch whose index names no expert gives zeros.
    """
    launches = [
        launch_of(plan, product, experts=experts, repeat=repeat) for plan in plans_for(product, chip, indexed=True)
    ]
    return Launch.best_of(launches) if launches else None
