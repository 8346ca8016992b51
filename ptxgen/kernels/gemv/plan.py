"""The GEMV's parameters, and the geometry that follows from them. `docs/gemv.md` explains both."""

from functools import lru_cache
from typing import Literal

from attrs import frozen

from ptxgen.errors import InputError
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.kernels.activations import Activation
from ptxgen.kernels.gemm.kinds import Kind, kind_of
from ptxgen.layout.nested import ceil_div
from ptxgen.layout.scales import ATOM_COLUMNS, ATOM_ROWS, BAND

Floats = Literal["none", "bf16", "f16", "f32"]

TILE_ROWS = 32
"""The rows of weights that a warp multiplies at a time."""
THREAD_ROWS = 4
"""How many of a tile's rows one thread has a part of."""
LINES = TILE_ROWS // THREAD_ROWS
"""The quads in a warp, and so the neighbouring rows that it reads at once."""
QUAD = 4
"""The lanes that share a row in an MMA's fragment."""
STEP_BYTES = 64
"""The part of each row that a warp multiplies at a time."""
CODE_BYTES = TILE_ROWS * STEP_BYTES
VECTOR_BYTES = 16
MAX_ROWS = 16
MAX_DEPTH, MAX_TILES = 2**19, 64
"""With these, the bytes of a block's rows fit in a u32."""


@frozen(kw_only=True, cache_hash=True)
class Options:
    a: Literal["bf16", "f16"] = "bf16"
    b: str = "nvfp4"
    depth: int = 4096
    out_dtype: Literal["bf16", "f16", "f32"] = "bf16"
    rows: Literal[2, 4, 8, 16] = 2
    tiles: int = 1
    warps: int = 8
    stages: Literal[2, 3, 4, 5, 6, 7, 8] = 4
    ragged: bool = True
    bias: Floats = "none"
    activation: Activation = "none"
    gated: bool = False
    residual: Floats = "none"
    norm: bool = False
    indexed: bool = False


@frozen
class Plan:
    """A block takes `tiles` tiles of weights. In each pass over them, each of its warps takes one step along K."""

    options: Options
    kind: Kind

    @property
    def matrices(self) -> tuple[str, ...]:
        return ("b", "up") if self.options.gated else ("b",)

    @property
    def threads(self) -> int:
        return WARP_SIZE * self.options.warps

    @property
    def blocks(self) -> int:
        """How many blocks an SM's registers must hold: two, unless a thread would need more than 128."""
        options, span = self.options, self.outer_group and self.scale_span
        has_many_scales = span > 16 or (span == 16 and (options.norm or options.gated))
        return 1 if options.warps > 8 or self.halves > 1 or has_many_scales else 2

    @property
    def row_bytes(self) -> int:
        return self.options.depth * self.kind.bits // 8

    @property
    def step(self) -> int:
        """The number of weights of one row in a step."""
        return STEP_BYTES * 8 // self.kind.bits

    @property
    def pass_bytes(self) -> int:
        """The bytes of one row that a pass covers."""
        return STEP_BYTES * self.options.warps

    @property
    def passes(self) -> int:
        return ceil_div(self.row_bytes, self.pass_bytes)

    @property
    def has_tail(self) -> bool:
        """Whether the last pass reaches past the end of the rows."""
        return self.row_bytes % self.pass_bytes != 0

    @property
    def run_bytes(self) -> int:
        """The neighbouring bytes of a row that go to one thread. The four runs of a quad make a chunk.

        A scale that multiplies weights must cover a run, and one that multiplies an MMA's sums must cover a chunk.
        """
        return 8 if self.kind.inner_group else self.kind.bits

    @property
    def run(self) -> int:
        """The number of weights in a run."""
        return self.run_bytes * 8 // self.kind.bits

    @property
    def chunks(self) -> int:
        """The number of chunks in a step."""
        return STEP_BYTES // (QUAD * self.run_bytes)

    @property
    def row_stride(self) -> int:
        """The distance between a thread's rows. With interleaved scales, they are rows whose scales lie together."""
        return BAND if self.kind.inner_group else LINES

    @property
    def whole_rows(self) -> int:
        """What N must be a multiple of for every tile to be full."""
        return ATOM_ROWS if self.kind.inner_group else TILE_ROWS

    @property
    def outer_group(self) -> int:
        """The group of the plain scales that the main loop applies, or 0. A zero point cannot wait for the end."""
        return self.kind.outer_group or self.kind.has_zeros * MAX_DEPTH

    @property
    def entry_bytes(self) -> int:
        """The size of a group's plain scale, with its zero point."""
        return self.kind.scale.bits // 8 * (1 + self.kind.has_zeros)

    @property
    def scale_pitch(self) -> int:
        """The bytes in one row of plain scales."""
        return self.entry_bytes * ceil_div(self.options.depth, self.outer_group)

    @property
    def scale_span(self) -> int:
        """The bytes of one row's plain scales that a step needs."""
        return self.entry_bytes * ceil_div(self.step, self.outer_group)

    @property
    def scale_bytes(self) -> int:
        """The room for the scales of one step of a tile. Plain ones are copied as the whole words that they lie in."""
        if group := self.kind.inner_group:
            return TILE_ROWS * max(ATOM_COLUMNS, self.step // group)
        if not self.outer_group:
            return 0
        straddles = self.scale_pitch % 4 != 0 and self.scale_span > self.entry_bytes
        return TILE_ROWS * 4 * (ceil_div(self.scale_span, 4) + straddles)

    @property
    def stage_bytes(self) -> int:
        return CODE_BYTES + self.scale_bytes

    @property
    def ring_bytes(self) -> int:
        """The size of all the warps' stages, which is also the most that a block has in flight."""
        return self.options.warps * self.options.stages * self.stage_bytes

    @property
    def norms_sums(self) -> bool:
        """Whether the norm's factor waits for the epilogue. In f16, rows times its weight could leave the range."""
        return self.options.norm and self.options.a == "bf16"

    @property
    def halves(self) -> int:
        """How many MMAs it takes to cover the rows of `a`, eight at a time."""
        return ceil_div(self.options.rows, 8)

    @property
    def shared_bytes(self) -> int:
        """The rings, each warp's partial sums, and its sums of squares."""
        options = self.options
        sums = len(self.matrices) * options.tiles * TILE_ROWS + options.norm
        return self.ring_bytes + 4 * options.warps * options.rows * sums

    @property
    def grid(self) -> tuple[str, str]:
        """The grid's formulas. A matrix of a stack may start anywhere in a band of interleaved scales."""
        unit, options = self.whole_rows, self.options
        rows = "n"
        if options.ragged and self.kind.inner_group:
            rows += f" + {unit - 1}" + " * min(max(batches, 1) - 1, 1)" * (not options.indexed)
        return f"cdiv(cdiv({rows}, {unit}) * {unit // TILE_ROWS}, {options.tiles})", "batches"


def refusal(plan: Plan) -> str | None:
    """Return why the GEMV cannot be built with this plan, or None if it can."""
    options, kind = plan.options, plan.kind
    if not (1 <= options.tiles <= MAX_TILES and 1 <= options.warps <= 16):
        return f"1 to {MAX_TILES} tiles and 1 to 16 warps, not {options.tiles} and {options.warps}"
    if kind.inner_group and plan.passes > 1 and options.warps * plan.step % (ATOM_COLUMNS * kind.inner_group):
        return f"an even number of warps for {options.b}, not {options.warps}"
    if kind.bits < 4 or (kind.is_half and kind.text != options.a):
        return f"weights of {options.a} or in a scheme of 4 to 8 bits, not {options.b}"
    unit = max(8, VECTOR_BYTES * 8 // kind.bits, kind.inner_group)
    if not 0 < options.depth <= MAX_DEPTH or options.depth % unit:
        return f"a depth that is a multiple of {unit}, up to 2^19; not {options.depth}"
    if kind.inner_group and not (options.a == "bf16" if kind.scale.name == "ue8m0" else kind.element.name == "e2m1"):
        return f'plain scales for {options.a} by {options.b}; add "layout=plain" to the scheme'
    if 0 < plan.outer_group < QUAD * plan.run:
        return f"plain scales for groups of {QUAD * plan.run} or more, not {plan.outer_group}"
    if plan.outer_group and plan.scale_pitch % 4 and kind.outer and kind.outer[0] != 1:
        return "scales for blocks of rows only in rows of a multiple of 4 bytes"
    return None


@lru_cache(maxsize=1024)
def plan_for(options: Options) -> Plan:
    plan = Plan(options, kind_of(options.b))
    if reason := refusal(plan):
        raise InputError(f"The GEMV takes {reason}.")
    return plan
