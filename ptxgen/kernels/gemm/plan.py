"""From a GEMM's options and target to its instruction, tiles, warps and stages. Nothing here emits PTX."""

import math
from functools import cached_property, lru_cache

from attrs import evolve, frozen

from ptxgen.errors import InputError, TargetError
from ptxgen.formats.names import FLOAT_NAMES
from ptxgen.formats.schemes import Scheme
from ptxgen.isa.table import exists_on, require_on
from ptxgen.isa.targets import WARP_SIZE, Target
from ptxgen.kernels.gemm.kinds import LONGEST_RUN, Kind, kind_of, named_scheme
from ptxgen.kernels.gemm.options import Options
from ptxgen.kernels.quantized_store import require_local
from ptxgen.layout.layout import Layout
from ptxgen.layout.nested import ceil_div
from ptxgen.layout.scales import ATOM_COLUMNS, band_order
from ptxgen.tiles import wgmma
from ptxgen.tiles.atoms import MmaAtom
from ptxgen.tiles.mma import TiledMma
from ptxgen.tiles.pipeline import Pipeline
from ptxgen.tiles.scales import BlockScales
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.tma_pipeline import WARPGROUP, TmaPipeline

_NEEDS = {
    "cp_async": "cp.async.commit_group",
    "tma": "setmaxnreg.inc.sync.aligned.u32",
    "wgmma": "wgmma.fence.sync.aligned",
}
_FP8 = {"e4m3", "e5m2"}
_WARP_ROWS = 64
FEW_ROWS = 32
"""A tile of up to this many rows of A is bound by reading B."""


def native_atom(a: Kind, b: Kind, target: Target) -> str | None:
    """The MMA that takes both operands as they are stored, whether or not the target has it."""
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
    if set(names) <= _FP8:
        scaled = "m16n8k32.{}.{}.mxf8f6f4".format(*names)  # With unit scales, it is reported to run twice as fast.
        return scaled if exists_on(MmaAtom(scaled).spelling, target) else "m16n8k32.{}.{}".format(*names)
    return "m16n8k32.s8" if names == ("s8", "s8") else None


@frozen(slots=False)
class Plan:
    target: Target
    options: Options

    @cached_property
    def a(self) -> Kind:
        return kind_of(self.options.a)

    @cached_property
    def b(self) -> Kind:
        return kind_of(self.options.b)

    @cached_property
    def out_scheme(self) -> Scheme | None:
        text = self.options.out_dtype
        return None if text in FLOAT_NAMES else require_local(named_scheme(text, "out_dtype", FLOAT_NAMES))

    @cached_property
    def unpacks(self) -> bool:
        """Whether B is widened to A's 16 bits in registers."""
        return self.a.is_half and not self.b.is_half

    @cached_property
    def swapped(self) -> bool:
        """Whether B is the MMA's first operand. The second comes in eights of rows, and is loaded in longer runs."""
        return self.b.bits < self.a.bits or (self.a.bits == self.b.bits and self.options.tile_m <= FEW_ROWS)

    @cached_property
    def atom(self) -> MmaAtom:
        a, b = self.a, self.b
        if self.unpacks and (a.element.name, b.inner_group and b.scale.name) == ("f16", "ue8m0"):
            raise InputError(f'The values of {b.text} do not fit f16; give it ",layout=plain", or make A bf16.')
        name = (
            f"m16n8k16.{a.element}" if self.unpacks else native_atom(*((b, a) if self.swapped else (a, b)), self.target)
        )
        if name is None:
            raise InputError(f'No MMA multiplies {a.text} by {b.text}. Make A bf16 or f16, or "{a.text} as bf16".')
        return MmaAtom(name)

    @cached_property
    def run(self) -> int:
        """How much of K is summed apart and then added to the total; 0 for all of it.

        Outer scales need that. So does plain fp8, whose tensor cores keep fewer bits of a sum than f32 has.
        """
        groups = [kind.outer_group for kind in (self.a, self.b) if kind.outer_group]
        is_coarse = self.atom.elements["a"].name in _FP8 and not self.atom.groups and not self.options.fast_sums
        return math.gcd(LONGEST_RUN, *groups) if groups or is_coarse else 0

    @property
    def slice_k(self) -> int:
        """The depth of the fragments that are loaded at a time."""
        return min(32, self.run or 32) if self.unpacks else self.atom.shape[2]

    @property
    def trip_k(self) -> int:
        """The depth of one trip round the main loop, which holds whole stages, runs and words of scales."""
        steps = self.options.unroll * self.options.tile_k
        return max(steps, self.run, *(kind.inner_group * ATOM_COLUMNS for kind in (self.a, self.b)))

    @property
    def widens_fp8(self) -> bool:
        """From Hopper up to the sm_120 family, ptxas makes conversions and f16 MMAs of an fp8 `mma.sync`.

        It then needs a smaller tile, and all of a thread's registers, not to spill.
        """
        is_fp8 = self.atom.elements["a"].name in _FP8 and self.options.pipeline != "wgmma"
        return is_fp8 and 90 <= self.target.family < 120

    @property
    def most_sums(self) -> int:
        """Of one product, in a thread's registers."""
        return 128 >> bool(self.run or self.a.bits != self.b.bits) >> self.options.gated >> self.widens_fp8

    @cached_property
    def warps(self) -> tuple[int, int]:
        """Along M and along N: the split that loads and unpacks least."""
        m, n = self.options.tile_m, self.options.tile_n
        if self.options.pipeline == "wgmma":
            splits = [(m // 16, 1)] if m in (wgmma.ROWS, 2 * wgmma.ROWS) and n // 2 <= self.most_sums else []
        else:
            count, group = max(4, m * n // (WARP_SIZE * self.most_sums)), self.out_group
            least_m, least_n = (8, 16) if self.swapped else (16, 8)
            splits = [
                (down, count // down)
                for down in (1, 2, 4, 8)
                if down <= count <= 8
                and least_m <= m // down <= _WARP_ROWS
                and max(least_n, group) <= n * down // count <= _WARP_ROWS
                and m * n >= count * WARP_SIZE * group
            ]
        if not splits:
            raise InputError(
                f"This GEMM has no tile of {m}x{n}: its warps' shares would not fit; use 0 for either side."
            )
        return min(
            splits, key=lambda split: m // split[0] + n // split[1] * (1 + 2 * self.unpacks + self.options.gated)
        )

    @property
    def out_group(self) -> int:
        return (self.out_scheme and self.out_scheme.granularity[1]) or 0

    @property
    def threads(self) -> int:
        """Those that multiply."""
        return WARP_SIZE * math.prod(self.warps)

    @property
    def has_producer(self) -> bool:
        return self.options.pipeline != "cp_async"

    @property
    def block(self) -> int:
        return self.threads + WARPGROUP * self.has_producer

    @cached_property
    def tiled(self) -> TiledMma:
        """In the MMA's own order of operands."""
        (down, across), m, n = self.warps, self.options.tile_m, self.options.tile_n
        run, rows = max(8 if m <= FEW_ROWS else 16, self.out_group), list[Layout | None]([None, None])
        if self.a.inner_group and self.b.inner_group:  # A run along N is a sector of results, or a group of them.
            rows = [
                band_order(m, m // down, 8, paired=not self.swapped),
                band_order(n, n // across, run, paired=self.swapped),
            ]
        # Where widths differ, each thread takes neighbouring elements of K, so that one load brings it whole words.
        per_register, run = 2 if self.unpacks else 4, self.slice_k // 4
        along_k = Layout((per_register, 4, run // per_register), (1, run, per_register))
        turn = slice(None, None, -1 if self.swapped else 1)
        shape = [self.options.tile_m, self.options.tile_n][turn]
        order = *rows[turn], along_k if self.a.bits != self.b.bits else None
        return TiledMma(self.atom, (*shape, self.slice_k), list(self.warps)[turn], order)

    def scales_of(self, operand: str) -> BlockScales:
        """Its inner scales in a stage."""
        kind, rows = self.operands[operand]
        return BlockScales(kind.scale, (rows, ceil_div(self.options.tile_k, kind.inner_group)))

    @cached_property
    def operands(self) -> dict[str, tuple[Kind, int]]:
        """By the name of its argument, each one's kind and its rows in a tile. `up` is a gated product's second B."""
        weights = dict.fromkeys(["b", "up"][: 1 + self.options.gated], (self.b, self.options.tile_n))
        return {"a": (self.a, self.options.tile_m), **weights}

    @cached_property
    def stage(self) -> dict[str, SharedLayout]:
        """By the name of the argument that each tile is copied from."""
        found = {}
        for name, (kind, rows) in self.operands.items():
            piece = max(16, self.slice_k * kind.bits // 8) if self.a.bits != self.b.bits else 16
            found[name] = SharedLayout.row_major(kind.element, (rows, self.options.tile_k), piece)
            if kind.inner_group:
                found[f"{name}_scales"] = self.scales_of(name).layout
        return found

    @cached_property
    def stage_bytes(self) -> int:
        return (TmaPipeline if self.has_producer else Pipeline).stage_bytes([*self.stage.values()])

    @property
    def blocks(self) -> int:
        """How many share an SM. Two of four warps each hide each other's first loads and last stores."""
        halved = 2 * (max(2, self.options.stages) * self.stage_bytes + 1024) <= self.target.max_shared + 1024
        return 2 if self.threads <= WARPGROUP and halved else 1


@lru_cache(maxsize=4096)
def plan_for(target: Target, options: Options) -> Plan:
    """With every choice made."""
    plan = Plan(target, evolve(options, tile_m=options.tile_m or 128))

    def choose(**changes: object) -> Plan:
        return Plan(target, evolve(plan.options, **changes))  # type: ignore[arg-type]

    for spelling in (plan.atom.spelling, _NEEDS.get(options.pipeline, _NEEDS["cp_async"])):
        require_on(spelling, target)
    alike, few = plan.a.bits == plan.b.bits, plan.options.tile_m <= FEW_ROWS
    takes_wgmma = alike and not plan.atom.groups and plan.run in (0, LONGEST_RUN) and not few
    if options.pipeline == "auto":
        usable = {
            "wgmma": takes_wgmma and plan.options.tile_m <= 128,
            "tma": alike and not (few or plan.widens_fp8),
            "cp_async": True,
        }
        plan = choose(pipeline=next(name for name, ok in usable.items() if ok and exists_on(_NEEDS[name], target)))
    elif not {"cp_async": True, "tma": alike, "wgmma": takes_wgmma}[options.pipeline]:
        raise InputError(
            f'{options.pipeline} cannot feed this tile of {plan.a.text} by {plan.b.text}; use pipeline="auto".'
        )
    if not options.tile_n:
        widest = 8 * WARP_SIZE * plan.most_sums // max(128, plan.options.tile_m)
        plan = choose(tile_n=min(widest, 128) if plan.options.tile_m < 128 else widest)
    if not options.tile_k:
        row_bits = 1024 if few or not alike or target.max_shared > 128 << 10 else 512
        depth = row_bits // (plan.b.bits if few else max(plan.a.bits, plan.b.bits))
        plan = choose(tile_k=min(256, max(depth, 256 // min(plan.a.bits, plan.b.bits))))
        while plan.options.tile_k > 2 * plan.slice_k and plan.stage_bytes > target.max_shared // (4 if few else 2):
            plan = choose(tile_k=plan.options.tile_k // 2)
    depth = plan.options.tile_k
    if (
        depth < 2 * plan.slice_k
        or depth * min(plan.a.bits, plan.b.bits) < 128
        or (plan.has_producer and depth * plan.a.bits > 1024)
    ):
        raise InputError(f"tile_k is at least two MMAs and 16 bytes deep, and for TMA at most 128 bytes; not {depth}.")
    if not options.unroll:
        plan = choose(unroll=2 if plan.has_producer and plan.a.inner_group and plan.a.bits == 4 else 1)
    if not options.stages:
        room = (target.max_shared + 1024) // plan.blocks - 1024
        plan = choose(stages=max(2, min(6 if plan.has_producer else 4, room // plan.stage_bytes)))
    if (size := plan.options.stages * plan.stage_bytes) > target.max_shared:
        raise TargetError(
            f"This makes {size} bytes of shared memory, and a block on {target} has {target.max_shared}; "
            "use smaller tiles or fewer stages."
        )
    assert plan.warps
    return plan
