import re

import ml_dtypes
import numpy as np
import pytest
from support.launching import launch

from ptxgen import Ptr, Reg, Simulator, TensorMap, bf16, f32, kernel, u32
from ptxgen.errors import BuildError
from ptxgen.layout import Layout
from ptxgen.tiles import GlobalTensor, Pipeline, SharedLayout, SharedTile, TiledCopy, TiledMma, TmaPipeline
from ptxgen.toolchain.ptxas import assemble

TILE = 32, 64
BITS = {"f64": 64, "f32": 32, "bf16": 16, "e4m3": 8, "e2m1": 4}


@kernel(block=64)
def through_shared(
    k, out: Ptr, x: Ptr, rows: Reg[u32], columns: Reg[u32], pitch: Reg[u32], *, element: str, align: int
):
    source, destination = (
        GlobalTensor.of(k, p, (rows, columns), (pitch, 1), element=element, align=align).local_tile(
            TILE, (k.ctaid.x, k.ctaid.y)
        )
        for p in (x, out)
    )
    copy = TiledCopy.row_major(element, TILE, 64).get_slice(k)
    copy.copy(source, tile := SharedTile.allocate(k, SharedLayout.row_major(element, TILE)))
    k.cp_async_wait_all()
    k.bar_sync()
    copy.copy(tile, destination)


@pytest.mark.parametrize("size", [2, 4, 16])
@pytest.mark.parametrize("element", BITS)
def test_a_ragged_tensor_is_copied_to_its_edges_and_no_further_in_the_widest_vectors(device, element, size):
    size = max(size, BITS[element] // 8)
    align, width = 8 * size // BITS[element], 96 * BITS[element] // 8 - size
    x = np.random.default_rng(0).integers(1, 256, (37, width + size), np.uint8)
    program = through_shared.build(device.target, element=element, align=align)
    columns = 96 - align
    out = launch(device, device.load(program), np.zeros_like(x), x, 37, columns, 96, grid=(2, 2))
    np.testing.assert_array_equal(out, x * (np.arange(width + size) < width))
    assert {argument.alignment for argument in program.manifest.arguments[:2]} == {size}
    assert set(re.findall(r"cp\.async\.c.*?, (\d+)[,;]", program.ptx)) == ({str(size)} if size > 2 else set())


@pytest.mark.parametrize(("target", "store"), [("sm_80", "st.shared"), ("sm_90a", "stmatrix")])
def test_fragments_pass_through_a_swizzled_tile_transposed_with_no_conflict(target, store):
    tiled = TiledMma("m16n8k16.bf16", (64, 64, 64), warps=(2, 2))

    @kernel(block=128)
    def transpose(k, out: Ptr[bf16], x: Ptr[f32]):
        mma, tile = tiled.get_slice(k), SharedTile.allocate(k, SharedLayout.row_major(bf16, (64, 64)))
        mma.load(tiled.c, GlobalTensor.of(k, x, (64, 64))).store(tile)
        k.bar_sync()
        mma.load(tiled.c, tile.T).store(GlobalTensor.of(k, out, (64, 64)))

    device, x = (
        Simulator(target, sanitize="strict", profile=True),
        np.random.default_rng(0).random((64, 64), np.float32),
    )
    assemble(program := transpose.build(target))
    out = launch(device, device.load(program), np.zeros((64, 64), ml_dtypes.bfloat16), x, grid=1)
    np.testing.assert_array_equal(out, x.T.astype(ml_dtypes.bfloat16))
    assert store in program.ptx
    assert ".x4.trans" in program.ptx
    assert sum(line.bank_conflicts for line in device.last_profile.values()) == 0


def test_a_copy_from_cutes_layouts_gives_each_thread_its_cell():
    partition = TiledCopy.of(Layout((4, 8), (8, 1)), Layout((2, 4), (4, 1))).partition
    assert partition.shape == (8, 32)
    assert partition.coordinates[11].tolist() == [[2 + row, 12 + column] for row in range(2) for column in range(4)]


@pytest.mark.parametrize("pipeline", [Pipeline, TmaPipeline])
@pytest.mark.parametrize(("columns", "fill"), [(8, "zero"), (200, "zero"), (8, "nan")])
def test_a_pipeline_brings_each_tile_of_a_strip_once(pipeline, columns, fill):
    layout, copy = SharedLayout.row_major(f32, (32, 32)), TiledCopy.row_major(f32, (32, 32), 128)

    @kernel(block=256 if pipeline is TmaPipeline else 128, min_blocks=1)
    def row_sums(k, out: Ptr[f32], x: Ptr[f32], rows: Reg[u32], columns: Reg[u32], boxes: TensorMap):
        strip = GlobalTensor.of(k, x, (rows, columns), align=4, tensor_map=boxes).local_tile(
            (32, 32), (k.ctaid.x, None)
        )
        share = copy.get_slice(k)
        total = share.full(f32, 0).var()
        with pipeline(k, [layout], 3, 128).loop([strip], (columns + 31) // 32) as (tile,):
            total += share.load(tile)
        total.reduce("add", 1).store(GlobalTensor.of(k, out, (rows, 1)).local_tile((32, 1), (k.ctaid.x, 0)))

    device, x = (
        Simulator("sm_90a", sanitize="strict"),
        np.random.default_rng(0).integers(0, 99, (40, columns)).astype("f4"),
    )
    out, array = device.empty(40, "f32"), device.array(x)
    assemble(program := row_sums.build("sm_90a"))
    device.load(program).launch(
        out, array, *x.shape, device.tensor_map(array, (32, 32), swizzle=layout.tma_swizzle, fill=fill), grid=2
    )
    past_the_edge = np.nan if (pipeline, fill) == (TmaPipeline, "nan") else 0
    np.testing.assert_array_equal(out.numpy(), x.sum(axis=1) + past_the_edge)


def test_arithmetic_spreads_rows_and_columns_and_knows_its_places(device):
    tiled = TiledMma("m16n8k16.f16", (32, 24, 16), warps=(2, 1))

    @kernel(block=64)
    def centre(k, out: Ptr[f32], x: Ptr[f32]):
        values = tiled.get_slice(k).load(tiled.c, whole := GlobalTensor.of(k, x, (32, 24)))
        values = 2.0 * (values - values.reduce("max", 1)) + values.load_matching(whole[3:4])
        values = values.map_indexed(lambda value, row, column: k.selp(value, 0.0, column <= row))
        values[:, 8:24].store(GlobalTensor.of(k, out, (32, 16)))

    x = np.random.default_rng(0).integers(0, 99, (32, 24)).astype("f4")
    out = launch(device, device.load(centre.build(device.target)), np.zeros((32, 16), "f4"), x, grid=1)
    np.testing.assert_array_equal(out, np.tril(2 * (x - x.max(axis=1, keepdims=True)) + x[3])[:, 8:])


def test_a_register_chooses_a_part_of_a_shared_tile_and_an_index_a_matrix(device):
    @kernel(block=32)
    def part(k, out: Ptr[f32], x: Ptr[f32], which: Reg[u32]):
        tile = SharedTile.allocate(k, SharedLayout.row_major(f32, (32, 32)))
        TiledCopy.row_major(f32, (32, 32), 32).get_slice(k).load(GlobalTensor.of(k, x, (3, 32, 32))[which]).store(tile)
        k.bar_sync()
        copy = TiledCopy.row_major(f32, (8, 16), 32).get_slice(k)
        copy.copy(tile.local_tile((8, 16), (which, 1)), GlobalTensor.of(k, out, (8, 16), (1, 8)))

    x = np.random.default_rng(0).random((3, 32, 32), np.float32)
    out = launch(device, device.load(part.build(device.target)), np.zeros((16, 8), "f4"), x, 2, grid=1)
    np.testing.assert_array_equal(out, x[2, 16:24, 16:].T)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda k, x, tile: GlobalTensor.of(k, x, (4, 3), element="e2m1"), "must fill whole bytes"),
        (lambda k, x, tile: GlobalTensor.of(k, x, (4, k.tid.x.view(f32)), (1, 1)), "all u32"),
        (lambda k, x, tile: tile[0:40], "constant ranges within it"),
        (lambda k, x, tile: tile.local_tile((5, 8), (0, 0)), "does not divide"),
        (lambda k, x, tile: tile.local_tile((2, 32), (k.tid.x, 0)), "not laid out alike"),
        (lambda k, x, tile: Pipeline(k, [tile.layout], 1, 32), "2 or more stages"),
        (lambda k, x, tile: Pipeline(k, [tile.layout], 2, 32).advance(), "advances only within"),
        (
            lambda k, x, tile: Pipeline(k, [tile.layout], 2, 32).loop([GlobalTensor.of(k, x, (8, 64))], 2).__enter__(),
            "no strip",
        ),
    ],
)
def test_a_mistake_with_tiles_is_named(mistake, message):
    @kernel(block=32)
    def wrong(k, x: Ptr[f32]):
        mistake(k, x, SharedTile.allocate(k, SharedLayout.row_major(f32, (32, 32))))

    with pytest.raises(BuildError, match=message):
        wrong.build("sm_80")
