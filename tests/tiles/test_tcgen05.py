"""Tensor memory, accumulators and `tcgen05` products, each run under the strict sanitiser and assembled by ptxas."""

import runpy

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.paths import ROOT

from ptxgen import Ptr, Simulator, TensorMap, f32, kernel
from ptxgen.errors import BuildError, KernelFault
from ptxgen.formats import to_numpy
from ptxgen.tiles import (
    Accumulators,
    GlobalTensor,
    MappedTensor,
    Ring,
    Roles,
    SharedLayout,
    Tcgen05Mma,
    TensorMemory,
    TiledCopy,
)
from ptxgen.toolchain.ptxas import assemble


def launch(function, out, *inputs, grid=1, target="sm_100a"):
    program, sim = function.build(target), Simulator(target, sanitize="strict")
    assert not assemble(program).warnings
    sim.load(program).launch(result := sim.array(out), *map(sim.array, inputs), grid=grid)
    return result.numpy()


def small_integers(shape, element):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(to_numpy(element))


@pytest.mark.parametrize(
    ("types", "shape", "a_is", "b_is", "order"),
    [
        ("bf16", (256, 64, 128), "rows", "rows", "mma"),
        ("bf16", (128, 48, 32), "tensor memory", "rows", "rows"),
        ("f16", (128, 128, 32), "columns", "columns", "rows"),
        ("e4m3.e5m2", (256, 64, 96), "rows", "columns", "rows"),
        ("e4m3", (128, 16, 64), "tensor memory", "rows", "mma"),
        ("s8", (128, 160, 256), "rows", "rows", "mma"),
        ("tf32", (128, 16, 40), "rows", "rows", "rows"),
    ],
)
@pytest.mark.sweep(4)
def test_a_product_takes_operands_from_every_place(types, shape, a_is, b_is, order):
    tiled, (m, n, depth) = Tcgen05Mma(types, shape), shape
    a, b = (small_integers((rows, depth), element) for rows, element in zip((m, n), tiled.types, strict=True))
    flips = [how == "columns" for how in (a_is, b_is)]
    layouts = [
        SharedLayout.panels(x.element, x.shape[:: 1 - 2 * flip]) for x, flip in zip(tiled.layouts, flips, strict=True)
    ]

    @kernel(block=128, cluster=tiled.blocks)
    def product(k, out: Ptr, a_map: TensorMap, b_map: TensorMap, a_values: Ptr):
        ring, memory = Ring(k, layouts, 1, 0, pair=tiled.pair), TensorMemory(k, pair=tiled.pair)
        mma, held = tiled.get_slice(memory), memory.allocate(tiled.types[0], (128, depth))
        accumulators = Accumulators(memory, tiled.accumulator, tiled.tile, width=n)
        if a_is == "tensor memory":
            source = GlobalTensor.of(k, a_values, held.shape, element=held.element, align=16)
            TiledCopy(held.partition(order), 128).get_slice(k).load(source).store(held)
            memory.sync()
        with k.if_(k.tid.x == 0):
            with ring.fill() as tiles:
                for tile, tensor_map, flip in zip(tiles, (a_map, b_map), flips, strict=True):
                    at = (mma.rank * tile.shape[flip], 0)[:: 1 - 2 * flip]
                    tile.load(MappedTensor(k, tensor_map, tile.layout), at)
            with k.if_(k.ctaid.x == 0), accumulators.fill() as c, ring.drain() as tiles:
                left, right = (tile.T if flip else tile for tile, flip in zip(tiles, flips, strict=True))
                mma.start(c, held if a_is == "tensor memory" else left, right, add=False)
        with accumulators.take() as c:
            whole = GlobalTensor.of(k, out, (m, n), element=tiled.accumulator, align=4)
            c.load(order).store(whole.local_tile(tiled.tile, (k.ctaid.x, 0)))
        memory.free()

    stored = [x.T.copy() if flip else x for x, flip in zip((a, b), flips, strict=True)]
    out = launch(product, np.zeros((m, n), to_numpy(tiled.accumulator)), *stored, a, grid=tiled.blocks)
    assert_array_equal(out, a.astype("f8") @ b.astype("f8").T)


def turns(columns, early=False):
    """Five products of 96 columns, each of its own rows of A."""
    tiled = Tcgen05Mma("f16", (128, 96, 16))

    @kernel(block=160)
    def products(k, out: Ptr[f32], a: TensorMap, b: TensorMap):
        tensors = [MappedTensor(k, *each) for each in zip((a, b), tiled.layouts, strict=True)]
        ring, memory, roles = Ring(k, tiled.layouts, 2, 0), TensorMemory(k, 256), Roles(k, producer=32, consumers=128)
        memory.allocate(f32, (128, 256 - columns))
        mma, accumulators = tiled.get_slice(memory), Accumulators(memory, f32, tiled.tile, width=32)
        accumulators._held -= 32 * early
        with roles.producer(), k.for_(5) as number:
            with ring.fill() as (left, right):
                left.load(tensors[0], (128 * number, 0))
                right.load(tensors[1], (0, 0))
            with accumulators.fill() as c, ring.drain() as tiles:
                mma.start(c, *tiles, add=False)
        with roles.consumers():
            with k.for_(5) as number, accumulators.drain() as (column, part):
                part.store(GlobalTensor.of(k, out, (640, 96), align=4).local_tile(part.shape, (number, column // 32)))
            memory.free()

    a, b = small_integers((640, 16), "f16"), small_integers((96, 16), "f16")
    assert_array_equal(launch(products, np.zeros((640, 96), "f4"), a, b), a.astype("f8") @ b.astype("f8").T)


@pytest.mark.parametrize("columns", [128, 96, 160, 192])
@pytest.mark.sweep(4)
def test_accumulators_take_turns_in_whatever_columns_are_left(columns):
    turns(columns)


def test_releasing_overlapping_accumulators_too_early_is_a_finding():
    with pytest.raises(KernelFault, match="tensor memory"):
        turns(128, early=True)


def test_the_example_multiplies_nvfp4_on_ragged_shapes():
    example = runpy.run_path(str(ROOT / "examples/blackwell_gemm.py"))
    assert example["main"](m=140, n=264, depth=288) < 2e-3
    assert not assemble(example["blackwell_gemm"].build("sm_100f")).warnings


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda k: Tcgen05Mma("e2m1", (128, 128, 64)), "cannot multiply e2m1 by e2m1"),
        (lambda k: Tcgen05Mma("bf16", (64, 128, 64)), "M is 128 or 256"),
        (lambda k: Tcgen05Mma("e4m3", (128, 128, 64), scales="ue8m0"), "K a multiple of 128"),
        (lambda k: TensorMemory(k, 48), "32, 64, 128, 256 or 512"),
        (lambda k: TensorMemory(k, pair=True), "declare cluster=2"),
        (lambda k: TensorMemory(k, 32).allocate(f32, (128, 40)), "takes 64 columns .* only 32"),
        (lambda k: TensorMemory(k).allocate(f32, (128, 32))[:64], "keeps all its rows"),
        (lambda k: Tcgen05Mma("bf16", (256, 64, 64)).get_slice(TensorMemory(k)), "pair=True"),
        (lambda k: Accumulators(TensorMemory(k), f32, (128, 96)), "multiple of width=64"),
        (lambda k: Ring(k, [], 2, 0, multicast=True), "no multicast"),
    ],
)
def test_a_mistake_is_named(body, message):
    @kernel(block=128)
    def mistaken(k):
        body(k)

    with pytest.raises(BuildError, match=message):
        mistaken.build("sm_100a")
