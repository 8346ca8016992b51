"""A mistake with tiles or layouts is one of ptxgen's errors, at the call that makes it."""

from contextlib import nullcontext, suppress
from types import SimpleNamespace

import pytest

from ptxgen import Ptr, Reg, bf16, f32, kernel, layout, u32
from ptxgen.errors import BuildError, InputError, PtxgenError
from ptxgen.layout import Layout, Swizzle, SwizzledLayout
from ptxgen.tiles import (
    BlockScales,
    Feed,
    GlobalTensor,
    Partition,
    Pipeline,
    SharedLayout,
    SharedTile,
    TiledCopy,
    TiledMma,
    TmaPipeline,
)

SHAPE = 16, 16
TILED, WIDE = TiledMma("m16n8k16.bf16", (16, 16, 16)), TiledMma("m16n8k16.bf16", (32, 16, 16), (2, 1))
STAGE, MATRIX, SCALES = SharedLayout.row_major(bf16, SHAPE), Layout((4, 8), (8, 1)), BlockScales("ue4m3", (128, 4))


def build(use, target="sm_80", **bounds):
    @kernel(**{"block": 32} | bounds)
    def trial(k, x: Ptr[bf16], n: Reg[u32]):
        whole, tile, mma = GlobalTensor.of(k, x, (n, n), align=8), SharedTile.allocate(k, STAGE), TILED.get_slice(k)
        strip, sums = whole.local_tile(SHAPE, (n, None)), mma.zeros()
        use(SimpleNamespace(k=k, x=x, n=n, whole=whole, tile=tile, mma=mma, strip=strip, sums=sums))

    return trial.build(target)


def within(block, action=lambda: None):
    with block:
        action()


def pipeline(t):
    return Pipeline(t.k, [STAGE], 2, 32)


def run_fed(t, *feed):
    within((ring := pipeline(t)).run_each(nullcontext, lambda _: Feed(*feed)), ring.finish)


def operands(t):
    return t.mma.load(TILED.a, t.tile), t.mma.load(TILED.b, t.tile)


CALLS = {
    "GlobalTensor.of": lambda t: (GlobalTensor.of, t.k, t.x, (t.n, 16), (16, 1)),
    "GlobalTensor.local_tile": lambda t: (t.whole.local_tile, SHAPE, (0, t.n)),
    "GlobalTensor.narrow": lambda t: (t.whole.narrow, 0, t.n, 16),
    "GlobalTensor.clamped": lambda t: (t.whole.clamped, 0),
    "GlobalTensor[]": lambda t: (t.whole.__getitem__, 0),
    "SharedLayout": lambda t: (SharedLayout, bf16, MATRIX),
    "SharedLayout.row_major": lambda t: (SharedLayout.row_major, bf16, SHAPE, 16),
    "SharedTile.allocate": lambda t: (SharedTile.allocate, t.k, STAGE),
    "SharedTile.local_tile": lambda t: (t.tile.local_tile, (8, 8), (1, 0)),
    "SharedTile.view": lambda t: (t.tile.view, STAGE),
    "Partition.of": lambda t: (Partition.of, MATRIX, (8, 4)),
    "TiledCopy": lambda t: (lambda *given: TiledCopy(*given).get_slice(t.k).load(t.tile), TILED.a, 32),
    "TiledCopy.of": lambda t: (TiledCopy.of, MATRIX, Layout((1, 2)), SHAPE),
    "TiledCopy.row_major": lambda t: (TiledCopy.row_major, bf16, SHAPE, 32, 8, 0),
    "ThreadCopy.copy": lambda t: (TiledCopy.row_major(bf16, SHAPE, 32).get_slice(t.k).copy, t.sums, t.tile),
    "TiledMma": lambda t: (TiledMma, "m16n8k16.bf16", (16, 16, 16), (1, 1), (None, None, None)),
    "TiledMma.get_slice": lambda t: (TILED.get_slice, t.k, t.n),
    "ThreadMma.load": lambda t: (t.mma.load, TILED.a, t.tile),
    "ThreadMma.full": lambda t: (t.mma.full, TILED.c, bf16, 1.0),
    "ThreadMma.accumulate": lambda t: (t.mma.accumulate, t.sums, *operands(t)),
    "Fragment.store": lambda t: (t.sums.store, t.tile),
    "Fragment.to": lambda t: (t.sums.to, bf16),
    "Fragment.set": lambda t: (t.sums.set, t.sums),
    "Fragment.map": lambda t: (t.sums.map, t.k.max, 0.0),
    "Fragment.map_indexed": lambda t: (t.sums.map_indexed, lambda value, row, column: value),
    "Fragment.reduce": lambda t: (t.sums.reduce, "add", 1),
    "Fragment.retile": lambda t: (t.sums.retile, TILED.a),
    "Fragment.load_matching": lambda t: (t.sums.load_matching, t.tile),
    "Fragment*": lambda t: (lambda other: (t.sums * other, other * t.sums), t.k.mov(f32, 2.0)),
    "Fragment[]": lambda t: (t.sums.__getitem__, slice(0, 8)),
    "BlockScales.strip": lambda t: (SCALES.strip, t.k, t.x, (t.n, t.n), t.n),
    "BlockScales.view": lambda t: (SCALES.view, SharedTile.allocate(t.k, SCALES.layout), 0),
    "Pipeline": lambda t: (Pipeline, t.k, [STAGE], 2, 32),
    "Pipeline.loop": lambda t: (lambda *given: within(pipeline(t).loop(*given)), [t.strip], t.n),
    "Feed": lambda t: (lambda *feed: run_fed(t, *feed), [t.strip], 2, [1]),
    "Layout": lambda t: (Layout, (4, 8), (8, 1)),
    "Layout()": lambda t: (MATRIX, 1, 2),
    "Layout[]": lambda t: (MATRIX.__getitem__, 1),
    "Layout.of": lambda t: (Layout.of, MATRIX, MATRIX),
    "Layout.slice": lambda t: (MATRIX.slice, None, 2),
    "Layout.coordinate": lambda t: (MATRIX.coordinate, 2),
    "Swizzle()": lambda t: (Swizzle(3, 3, 3), 72),
    "SwizzledLayout": lambda t: (lambda *parts: SwizzledLayout(*parts)(1), Swizzle(3, 3, 3), MATRIX),
    "composition of a swizzle": lambda t: (lambda *parts: layout.composition(*parts)(1), Swizzle(3, 3, 3), MATRIX),
    "complement": lambda t: (layout.complement, MATRIX, 64),
    "left_inverse": lambda t: (layout.left_inverse, MATRIX),
    "coalesce": lambda t: (layout.coalesce, MATRIX, (1, 1)),
    "zipped_divide": lambda t: (layout.zipped_divide, MATRIX, (2, 4)),
    "logical_product": lambda t: (layout.logical_product, MATRIX, (2, 4)),
    "raked_product": lambda t: (layout.raked_product, MATRIX, MATRIX),
}


@pytest.mark.parametrize("name", CALLS)
def test_no_wrong_argument_gets_through_as_one_of_pythons_errors(name):
    def use(t):
        function, *right = CALLS[name](t)
        function(*right)
        others = [None, -1, 0, 5, 2.5, "text", (), (8,), [8, 8], (8.0, 8.0), (1, 2, 3), ("text", None), lambda: 0]
        others += [bf16, MATRIX, STAGE, TILED, TILED.b, t.k, t.x, t.n, t.whole, [t.whole[0]], t.tile, t.sums]
        for position in range(len(right)):
            for other in others:
                with suppress(PtxgenError):
                    function(*right[:position], other, *right[position + 1 :])
            with pytest.raises(PtxgenError):
                function(*right[:position], object(), *right[position + 1 :])

    build(use)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda t: t.mma.load(t.tile, TILED.a), r"load takes as `partition` a Partition \(such as tiled.a"),
        (lambda t: t.whole.local_tile(SHAPE, t.n), "`index` a tuple or a list, each a whole number or an integer"),
        (lambda t: t.sums.reduce("sum", 1), "one of 'add', 'max', 'min'; not 'sum'"),
        (lambda t: t.sums.map_indexed(lambda value: value), "its row and its column, so it must take 3"),
        (lambda t: t.sums + t.tile, "load a tile"),
        (lambda t: WIDE.get_slice(t.k), "64 threads share this tile, and a block has 32"),
        (lambda t: t.mma.load(WIDE.b, t.tile), "64 threads share operand B of 16x16, and this slice is one of 32"),
        (lambda t: Pipeline(t.k, [STAGE], 2, 16), "the block must be 16"),
        (lambda t: within(pipeline(t).run([t.strip], 2)), "was not finished"),
        (lambda t: within((ring := pipeline(t)).loop([t.strip], 2), ring.advance), "advances and finishes by itself"),
        (lambda t: t.whole.local_tile(SHAPE, (-1, 0)), "count from 0 up"),
        (lambda t: t.strip.local_tile((8, 16), (2, 0)), "reaches out of"),
        (lambda t: t.tile.local_tile((8, 8), (8, 0)), "an index counts tiles"),
        (lambda t: GlobalTensor.of(t.k, t.x, (3, 16, 16))[3], "no index 3"),
        (lambda t: list(t.whole), "not a list"),
    ],
)
def test_a_mistake_is_named_at_its_line(mistake, message):
    with pytest.raises(BuildError, match=message) as caught:
        build(mistake)
    assert "test_mistakes.py" in caught.value.where


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"block": 256, "min_blocks": 1}, "128 more for the producer, but a block has 256 along x"),
        ({"block": 384}, r"declare @kernel\(block=384, min_blocks=1\)"),
        ({"block": 384, "min_blocks": 2}, "min_blocks=1"),
    ],
)
def test_a_tma_pipeline_needs_the_bounds_that_it_counts_on(bounds, message):
    with pytest.raises(BuildError, match=message):
        build(lambda t: TmaPipeline(t.k, [STAGE], 2, 256), "sm_120a", **bounds)


def test_none_leaves_an_axis_of_a_shared_tile_whole():
    def use(t):
        assert t.tile.local_tile((8, 8), (None, 1)).shape == (16, 8)
        assert t.tile.local_tile((8, 8), (1, None)).origin == (8, 0)

    build(use)


def test_a_layout_unpacks_into_its_modes_and_has_no_others():
    assert [*MATRIX] == [Layout(4, 8), Layout(8, 1)]
    with pytest.raises(InputError, match="has 2 modes"):
        MATRIX[2]
