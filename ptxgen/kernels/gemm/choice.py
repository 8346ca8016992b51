"""A problem's candidates: the configurations that the main loops offer, on their grids, ranked by the model."""

import math
from collections.abc import Iterator
from contextlib import suppress

from attrs import asdict, evolve

from ptxgen.errors import InputError, TargetError
from ptxgen.isa.chips import Chip
from ptxgen.kernels.gemm.families import FAMILIES, plan_for
from ptxgen.kernels.gemm.kernel import launch_of
from ptxgen.kernels.gemm.model import estimate
from ptxgen.kernels.gemm.options import Config, Operation
from ptxgen.kernels.gemm.plan import FEW_ROWS, Plan, Problem
from ptxgen.kernels.gemm.tiling import Tiling, as_dense
from ptxgen.kernels.launch import Launch
from ptxgen.kernels.product import Product

_FULL = 0.9
"""The part of the SMs with a block at which a chip counts as filled."""
_KEPT = 16
"""How many candidates a product keeps for tuning."""
_PLACE_OF_PLAIN = 3
"""The lowest place of the best candidate that leaves the kernel's own defaults alone, so that tuning times it."""


def _offered(family: type[Plan], operation: Operation, asked: Config, problem: Problem, chip: Chip) -> Iterator[Plan]:
    """Yield the plans of a family's offers that can be built. A choice that `asked` makes is kept."""
    lowest = 0
    for offer in family.offers(chip.target, operation, problem, chip):
        config = asked.completed_by(offer)
        with suppress(InputError, TargetError):
            plan = plan_for(chip.target, operation, config)
            if not config.unroll and problem.depth % plan.iteration_k:  # Unrolling must not add a step of zeros.
                plan = plan_for(chip.target, operation, evolve(config, unroll=1))
            lowest = lowest or plan.config.tile_m
            if problem.m > FEW_ROWS or plan.config.tile_m == lowest:
                yield plan


def _schedules(plan: Plan, problem: Problem, chip: Chip) -> Iterator[Tiling]:
    tiles, slots = Tiling.tiles_of(plan, problem), max(plan.cluster, chip.sms * plan.blocks)
    slots -= slots % plan.cluster
    if plan.operation.grouped:  # Uneven groups can have up to twice the tiles that are expected.
        yield Tiling(plan, problem, min(2 * tiles, slots))
        return
    must_split = plan.config.split
    if not must_split:
        yield (whole := Tiling(plan, problem, min(tiles, slots)))
        if whole.iterations == 1 or not plan.can_split:
            return
    plan = plan_for(plan.target, plan.operation, evolve(plan.config, split=True))
    for grid in dict.fromkeys([slots, chip.sms, *(tiles * parts for parts in (2, 3, 4, 8) if tiles * parts < slots)]):
        if must_split or tiles % grid:
            yield Tiling(plan, problem, grid, tiles % grid)
        if tiles % grid and tiles > grid:  # With a whole wave more, no tile has over two parts.
            yield Tiling(plan, problem, grid, tiles % grid + grid)


def candidates(operation: Operation, problem: Problem, chip: Chip, asked: Config = Config()) -> list[Tiling]:  # noqa: B008
    """Return the ways to run a problem, from the lowest modelled time up, keeping the choices that `asked` makes.

    With few rows a tile holds them all, so that each weight is read once, and launches that fill the chip come first.
    """
    if not problem.depth:  # No tensor map is empty.
        asked = evolve(asked, pipeline="cp_async")
    typical = problem
    if operation.grouped:  # Groups differ, so a tile should hold more rows than their mean.
        typical = (dense := as_dense(problem))._replace(m=min(problem.m, dense.m + 2 * math.isqrt(dense.m)))
    offered = [list(_offered(family, operation, asked, typical, chip)) for family in FAMILIES]
    plans = dict.fromkeys(plan for each in offered for plan in each) or [plan_for(chip.target, operation, asked)]

    def rank(tiling: Tiling) -> tuple[bool, float]:
        return typical.m <= FEW_ROWS and tiling.busy_blocks < _FULL * chip.sms, estimate(tiling, chip).total

    ranked = sorted((tiling for plan in plans for tiling in _schedules(plan, problem, chip)), key=rank)
    defaults = {evolve(plan.config, split=False) for plan in offered[-1]}
    place = next((n for n, each in enumerate(ranked) if evolve(each.plan.config, split=False) in defaults), 0)
    ranked.insert(min(place, _PLACE_OF_PLAIN), ranked.pop(place))
    return ranked


def gemm_launches(product: Product, chip: Chip) -> list[Launch]:
    """Return the GEMM's launch records for a product, best first. It folds in no norm."""
    fields = asdict(product)
    if fields.pop("norm"):
        return []
    problem = Problem(*map(fields.pop, Problem._fields))
    operation = Operation(**fields, align=math.gcd(8, product.n))  # type: ignore[arg-type]
    return [launch_of(tiling) for tiling in candidates(operation, problem, chip)[:_KEPT]]
