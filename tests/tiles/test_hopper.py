"""Rings, roles, mapped tensors and `wgmma`, each run under the strict sanitiser and assembled by ptxas."""

import ml_dtypes
import numpy as np
import pytest

from ptxgen import Ptr, Reg, Simulator, TensorMap, bf16, f32, kernel, u32
from ptxgen.errors import BuildError, InputError, KernelFault
from ptxgen.formats import to_numpy
from ptxgen.tiles import (
    BlockScales,
    GlobalTensor,
    MappedTensor,
    Ring,
    Roles,
    Scheduler,
    SharedLayout,
    SharedTile,
    TiledCopy,
    TiledMma,
    TmaStore,
    WarpgroupMma,
)
from ptxgen.toolchain.ptxas import assemble

BF16 = ml_dtypes.bfloat16


@pytest.fixture
def hopper(device):
    if isinstance(device, Simulator):
        return Simulator("sm_90a", sanitize="strict")
    if device.target.name != "sm_90a":
        pytest.skip(f"{device} is not sm_90a")
    return device


def launch(device, function, *arguments, grid=1):
    program = function.build("sm_90a")
    assert not assemble(program).warnings
    assert program.manifest.driver <= (12, 4)
    device.load(program).launch(*arguments, grid=grid)


def small_integers(shape, dtype, seed=0):
    """Any order of adding their products gives the same sum."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize(
    ("types", "shape", "warpgroups", "a_is", "b_is", "accumulator"),
    [
        ("bf16", (64, 128, 128), (1, 1), "rows", "rows", None),
        ("bf16", (128, 128, 32), (2, 1), "columns", "columns", None),
        ("f16", (128, 24, 48), (1, 1), "registers", "rows", "f16"),
        ("e4m3.e5m2", (128, 32, 96), (2, 2), "registers", "rows", None),
        ("bf16", (64, 80, 64), (1, 1), "registers", "columns", None),
        ("s8", (256, 48, 256), (2, 1), "rows", "rows", None),
        ("tf32", (64, 16, 40), (1, 2), "rows", "rows", None),
        ("f16", (64, 192, 16), (1, 2), "columns", "columns", None),
    ],
)
def test_wgmma_multiplies_operands_from_every_place(hopper, types, shape, warpgroups, a_is, b_is, accumulator):
    tiled, (m, n, depth) = WarpgroupMma(types, shape, warpgroups, accumulator=accumulator), shape
    a, b = (small_integers((rows, depth), to_numpy(t), rows) for rows, t in zip((m, n), tiled.types, strict=True))
    stored = [x.T.copy() if how == "columns" else x for x, how in [(a, a_is), (b, b_is)]]
    swizzles = 32 if shape == (64, 192, 16) else None
    layouts = [SharedLayout.panels(t, x.shape, swizzles) for t, x in zip(tiled.types, stored, strict=True)]

    @kernel(block=tiled.threads)
    def product(k, out: Ptr, a: TensorMap, b: TensorMap):
        ring, mma = Ring(k, layouts, 1, tiled.threads), tiled.get_slice(k)
        with k.if_(k.tid.x == 0), ring.fill() as tiles:
            for tile, tensor_map in zip(tiles, (a, b), strict=True):
                tile.load(MappedTensor(k, tensor_map, tile.layout), (0, 0))
        with ring.drain() as (x, w):
            x = mma.load(tiled.a, x) if a_is == "registers" else x.T if a_is == "columns" else x
            w = w.T if b_is == "columns" else w
            twice = mma.product(x, w, mma.product(x, w))
        twice.store(GlobalTensor.of(k, out, (m, n), element=tiled.accumulator))

    out = hopper.empty((m, n), tiled.accumulator.name)
    launch(hopper, product, out, *map(hopper.array, stored))
    assert np.array_equal(out.numpy(), 2 * a.astype(float) @ b.astype(float).T)


def test_two_rings_run_in_one_kernel_at_their_own_pace(hopper):
    """As in attention: (q @ keys.T) @ values, with the first product as the second's A, and the values transposed."""
    scores, output = WarpgroupMma(bf16, (64, 32, 128)), WarpgroupMma(bf16, (64, 128, 32))
    layout, steps = SharedLayout.panels(bf16, (32, 128)), 5

    @kernel(block=256, min_blocks=2)
    def chained(k, out: TensorMap, q: Ptr[bf16], keys: TensorMap, values: TensorMap):
        rings = Ring(k, [layout], 2, 128, fenced=False), Ring(k, [layout], 3, 128, fenced=False)
        roles, result = Roles(k, consumers=128), TmaStore(k, out, f32, output.c, buffers=3)
        with roles.producers():
            for warp, (ring, tensor_map) in enumerate(zip(rings, (keys, values), strict=True)):
                with roles.producer_warp(warp), k.if_(k.elect()[1]), k.for_(steps) as step, ring.fill() as (tile,):
                    tile.load(MappedTensor(k, tensor_map, layout), (32 * step, 0))
        with roles.consumers():
            first, second = scores.get_slice(k), output.get_slice(k)
            queries, total = first.load(scores.a, GlobalTensor.of(k, q, (64, 128))), second.zeros()
            with k.for_(steps):
                with rings[0].drain() as (key_tile,):
                    weights = first.product(queries, key_tile).to(bf16)
                with rings[1].drain() as (value_tile,):
                    second.accumulate(total, weights, value_tile.T)
            result.store(total, (0, 0))
            result.finish()

    q, keys, values = (small_integers((rows, 128), BF16, n) for n, rows in enumerate((64, 32 * steps, 32 * steps)))
    launch(hopper, chained, out := hopper.empty((64, 128), "f32"), *map(hopper.array, (q, keys, values)))
    weights = (q.astype(float) @ keys.astype(float).T).astype(BF16)
    assert np.array_equal(out.numpy(), weights.astype(float) @ values.astype(float))


@pytest.mark.parametrize(
    ("shape", "row_axis", "at", "tile"),
    [
        ((700,), -2, (64,), (1, 512)),
        ((300, 40), -2, (4, 8), (512, 16)),
        ((2, 20, 72), -2, (1, 8, 8), (16, 96)),
        ((2, 20, 3, 64), 1, (1, 0, 2, 0), (8, 64)),
        ((9, 2, 2, 3, 32), 0, (2, 1, 0, 2, 0), (8, 32)),
    ],
)
def test_tma_loads_stores_and_reduces_at_every_rank(hopper, shape, row_axis, at, tile):
    layout = SharedLayout.panels(f32, tile) if len(shape) > 1 else SharedLayout.row_major(f32, tile, piece=128)

    @kernel(block=32)
    def moved(k, stored: TensorMap, added: TensorMap, source: TensorMap):
        tensors = [
            MappedTensor(k, each, layout, rank=len(shape), row_axis=row_axis) for each in (stored, added, source)
        ]
        ring = Ring(k, [layout], 1, 32)
        with k.if_(k.elect()[1]):
            with ring.fill() as (stage,):
                stage.load(tensors[2], at)
            ring.consumer.wait()
            tensors[0].store(ring.consumer.tiles[0], at)
            tensors[1].reduce("add", ring.consumer.tiles[0], at)
            k.cp_async_bulk_wait_group(0)

    x, extents = small_integers(shape, np.float32), [1] * len(shape)
    extents[row_axis % len(shape)], extents[-1] = tile
    inside = np.zeros(shape, bool)
    inside[tuple(slice(start, start + extent) for start, extent in zip(at, extents, strict=True))] = True
    outs = [hopper.array(np.full(shape, 100, np.float32)) for _ in range(2)]
    launch(hopper, moved, *outs, hopper.array(x))
    assert np.array_equal(outs[0].numpy(), np.where(inside, x, 100))
    assert np.array_equal(outs[1].numpy(), np.where(inside, x + 100, 100))


@pytest.mark.parametrize("multicast", [True, "x", "y"])
def test_a_multicast_brings_the_whole_tile_to_each_block_that_shares_it(hopper, multicast):
    layout, steps = SharedLayout.panels(bf16, (32, 128)), 3
    copy = TiledCopy.row_major(bf16, layout.shape, 128)

    @kernel(block=160, cluster=(2, 2))
    def shared_out(k, out: Ptr[bf16], x: TensorMap):
        ring, roles = Ring(k, [layout], 2, 128, multicast=True), Roles(k, producer=32, consumers=128)
        group = {True: 0, "x": k.ctaid.y, "y": k.ctaid.x}[multicast]
        with roles.producer():
            with k.for_(steps) as step, ring.fill() as (tile,):
                tile.load(MappedTensor(k, x, layout, rank=3, multicast=multicast), (group, 32 * step, 0))
            ring.finish()
        with roles.consumers():
            mine, own = copy.get_slice(k), GlobalTensor.of(k, out, (2, 2, 32 * steps, 128))[k.ctaid.x][k.ctaid.y]
            with k.for_(steps) as step, ring.drain() as (tile,):
                mine.copy(tile, own.local_tile(layout.shape, (step, 0)))

    x, out = small_integers((2, 32 * steps, 128), BF16), hopper.empty((2, 2, 32 * steps, 128), "bf16")
    launch(hopper, shared_out, out, hopper.array(x), grid=(2, 2))
    assert (out.numpy() == {True: x[0], "x": x[None], "y": x[:, None]}[multicast]).all()


def test_threads_fill_a_ring_and_a_consumer_releases_behind_its_cursor(hopper):
    layout, tiled, steps = SharedLayout.panels(bf16, (64, 16)), WarpgroupMma(bf16, (64, 64, 16)), 7

    @kernel(block=256, min_blocks=1)
    def gram(k, out: Ptr[f32], x: Ptr[bf16]):
        ring, roles = Ring(k, [layout], 3, 128, producers=128, fenced=False), Roles(k, consumers=128)
        with roles.producers() as thread:
            copy = TiledCopy.row_major(bf16, layout.shape, 128).get_slice(k, thread)
            with k.for_(steps) as step, ring.fill() as (tile,):
                copy.load(GlobalTensor.of(k, x, (64, 16 * steps)).local_tile(layout.shape, (0, step))).store(tile)
        with roles.consumers():
            mma, cursor = tiled.get_slice(k), ring.consumer
            total = mma.zeros()
            with k.for_(steps) as step:
                cursor.wait()
                mma.start(total, *cursor.tiles * 2)
                mma.wait(1)
                cursor.release(behind=1, when=step > 0)
                cursor.advance()
            mma.wait()
            total.store(GlobalTensor.of(k, out, (64, 64)))

    x = small_integers((64, 16 * steps), BF16)
    launch(hopper, gram, out := hopper.empty((64, 64), "f32"), hopper.array(x))
    assert np.array_equal(out.numpy(), x.astype(float) @ x.astype(float).T)


@pytest.mark.parametrize(
    ("partition", "buffers"),
    [
        (WarpgroupMma(bf16, (128, 112, 16), 2).c, 3),
        (WarpgroupMma(bf16, (128, 128, 16)).c, None),
        (WarpgroupMma(bf16, (64, 128, 16)).c.T, 1),
        (TiledMma("m16n8k16.bf16", (64, 128, 16), (2, 2)).c, None),
    ],
)
def test_a_tma_store_reuses_its_buffers_keeps_to_the_edges_and_meets_no_bank_conflict(hopper, partition, buffers):
    (rows, columns), threads = partition.shape, len(partition.threads)
    shape = rows + 5, columns + 8

    @kernel(block=threads)
    def copied(k, out: TensorMap, x: Ptr[bf16]):
        copy, result = TiledCopy(partition, threads).get_slice(k), TmaStore(k, out, bf16, partition, buffers=buffers)
        with Scheduler(k, shape, partition.shape).tiles() as tile:
            source = GlobalTensor.of(k, x, shape).narrow(0, tile.row, rows).narrow(1, tile.column, columns)
            result.store(copy.load(source), (tile.row, tile.column))
        result.finish()

    device = Simulator("sm_90a", sanitize="strict", profile=True) if isinstance(hopper, Simulator) else hopper
    x = np.random.default_rng(0).normal(size=shape).astype(BF16)
    launch(device, copied, out := device.empty(shape, "bf16"), device.array(x))
    assert np.array_equal(out.numpy(), x)
    assert sum(line.bank_conflicts for line in getattr(device, "last_profile", {}).values()) == 0


def test_a_hand_made_map_with_the_wrong_swizzle_is_refused(hopper):
    @kernel(block=32)
    def mapped(k, x: TensorMap):
        MappedTensor(k, x, SharedLayout.panels(bf16, (8, 32)))

    wrong = hopper.tensor_map(hopper.empty((8, 64), "bf16"), (8, 32), swizzle=128)
    with pytest.raises(InputError, match="swizzle"):
        launch(hopper, mapped, wrong)


TILE = SharedLayout.panels(bf16, (64, 64))


def unloaded(k, x):
    with Ring(k, [TILE, TILE], 2, 128).fill() as (first, _):
        first.load(MappedTensor(k, x, TILE), (0, 0))


def multicast_into_a_private_ring(k, x):
    with Ring(k, [TILE], 2, 128).fill() as (tile,):
        tile.load(MappedTensor(k, x, TILE, multicast=True), (0, 0))


def two_producers(k, _):
    for roles in [Roles(k, consumers=256), Roles(k, consumers=256)]:
        with roles.producer():
            pass


def multiply(k, a_layout, b_layout=TILE, types=bf16, flip=False):
    mma, a = WarpgroupMma(types, (64, 64, 64)).get_slice(k), SharedTile.allocate(k, a_layout)
    mma.start(mma.zeros(), a.T if flip else a, SharedTile.allocate(k, b_layout))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (unloaded, "Tile 1 of this stage was not loaded"),
        (multicast_into_a_private_ring, "make the ring with multicast=True"),
        (two_producers, "producers have already left"),
        (lambda k, _: Roles(k, consumers=128), "the block must be 256"),
        (lambda k, _: Roles(k, consumers=256, registers=(40, 240)), "would wait for ever"),
        (lambda k, _: Ring(k, [TILE], 2, 100), "whole warps"),
        (lambda k, x: MappedTensor(k, x, TILE, rank=6), "1 to 5 axes"),
        (lambda k, x: MappedTensor(k, x, SharedLayout.row_major(bf16, (64, 128))), "Use SharedLayout.panels"),
        (lambda k, x: MappedTensor(k, x, TILE).store(SharedTile.allocate(k, TILE), (0,)), "as 2 numbers"),
        (lambda k, x: MappedTensor(k, x, TILE).store(SharedTile.allocate(k, TILE), (0, 4)), "multiple of 16 bytes"),
        (lambda k, x: MappedTensor(k, x, TILE).reduce("xor", SharedTile.allocate(k, TILE), (0, 0)), "not bf16"),
        (lambda k, _: multiply(k, SharedLayout.row_major(bf16, (64, 64), piece=128)), "use SharedLayout.panels"),
        (lambda k, _: multiply(k, SharedLayout.panels(bf16, (64, 32))), "A must be a shared tile of 64x64 in bf16"),
        (lambda k, _: multiply(k, *[SharedLayout.panels("s8", (64, 64))] * 2, "s8", True), "transposes only f16"),
        (lambda k, _: WarpgroupMma("bf16.f16", (64, 64, 16)), "cannot multiply bf16 by f16"),
        (lambda k, _: WarpgroupMma(bf16, (64, 264, 16)), "N at most 256"),
        (lambda k, x: TmaStore(k, x, bf16, WarpgroupMma(bf16, (64, 8, 16)).c), "store it to a GlobalTensor"),
        (lambda k, _: Scheduler(k, (64, 64), (8, 8), cluster=(2, 2)), "a block for each of"),
    ],
)
def test_a_mistake_is_named_while_building(body, message):
    @kernel(block=384, cluster=2, min_blocks=1)
    def mistaken(k, x: TensorMap):
        body(k, x)

    with pytest.raises(BuildError, match=message):
        mistaken.build("sm_90a")


def test_a_strip_of_scales_that_starts_inside_an_atom_is_refused(sim):
    @kernel(block=32)
    def strip(k, scales: Ptr, row: Reg[u32], *, rows: int, at: int = -1, group: int = 0):
        tile = BlockScales("ue4m3", (rows, 4))
        tile.strip(k, scales, (512, 8), row if at < 0 else at, group)
        tile.view(SharedTile.allocate(k, tile.layout))

    for params, message in [
        ({"rows": 128, "at": 64}, "first row must be a multiple of 128, not 64"),
        ({"rows": 64, "at": 32}, "first row must be a multiple of 64, not 32"),
        ({"rows": 64, "at": 64}, "give view the same row as strip"),
        ({"rows": 128, "at": 0, "group": 2}, "first group must be a multiple of 4"),
    ]:
        with pytest.raises(BuildError, match=message):
            strip.build(sim.target, **params)
    function, scales = sim.load(strip.build(sim.target, rows=128)), sim.empty(4096, "u8")
    function.launch(scales, 256, grid=1)
    with pytest.raises(KernelFault, match="trap"):
        function.launch(scales, 64, grid=1)
