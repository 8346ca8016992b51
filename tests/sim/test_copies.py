"""Bulk and tensor copies in the forms that Triton does not write, against NumPy's reading of the manual."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.launching import Empty, launch

from ptxgen import Ptr, Reg, Simulator, b64, kernel, s32, u8, u32
from ptxgen.errors import KernelFault
from ptxgen.sim.tensor_map import TENSOR_MAP
from ptxgen.toolchain.ptxas import assemble


@pytest.fixture
def sim():
    return Simulator("sm_100a", sanitize=True)


def load(sim, function):
    assemble(program := function.build(sim.target))
    return sim.load(program)


def new_mbarrier(k, count=1):
    mbarrier = k.shared(b64, 1)
    k.mbarrier_init(mbarrier, count, when=k.tid.x == 0)
    k.barrier_cluster_arrive()
    k.barrier_cluster_wait()
    return mbarrier


def wait(k, mbarrier):
    with k.loop():
        k.break_(when=k.mbarrier_try_wait_parity(mbarrier, 0))


def tensor_map(array, box, bits=None, **fields):
    """`array` is on the device; its last axis is the tensor's first."""
    sizes, tensor = list(array.shape[::-1]), np.zeros((), TENSOR_MAP)
    tensor["global_stride"][: len(sizes) - 1] = np.cumprod(sizes)[:-1] * array.dtype.itemsize
    sizes[0] = sizes[0] * 8 // bits if bits else sizes[0]
    tensor["global_dim"][: len(sizes)], tensor["box_dim"][: len(box)], tensor["element_stride"] = sizes, box, 1
    defaults = {"global_address": array.address, "rank": len(sizes) - 1, "elemtype": array.dtype.itemsize // 2}
    for name, value in (defaults | fields).items():
        tensor[name] = value
    return np.frombuffer(tensor.tobytes(), np.uint8)


def fetched(sim, tensor, start, size, counted=None, offset=0, **options):
    """Shared memory after one tensor copy."""

    @kernel(block=1)
    def fetch(k, out: Ptr[u8], tensor: Ptr):
        stage, mbarrier = k.shared(u8, offset + size, align=1024) + offset, new_mbarrier(k)
        k.mbarrier_arrive_expect_tx(mbarrier, counted or size)
        k.cp_async_bulk_tensor(stage, (tensor, start), mbarrier, **options)
        wait(k, mbarrier)
        k.cp_async_bulk(out, stage, size)
        k.cp_async_bulk_commit_group()
        k.cp_async_bulk_wait_group(0)

    return launch(sim, load(sim, fetch), Empty(size, "u8"), tensor, grid=1)


def numbered(*shape, dtype=np.uint16):
    return np.arange(1, np.prod(shape) + 1).astype(dtype).reshape(shape)


@pytest.mark.parametrize(("fill_mode", "fill"), [(0, 0), (1, 0x7FF7)])
def test_a_box_over_the_edges_is_filled_and_strides_skip(sim, fill_mode, fill):
    x = sim.array(values := numbered(3, 5, 16))
    tensor = tensor_map(x, [32, 7, 2], element_stride=[1, 2, 1, 1, 1], fill_mode=fill_mode, elemtype=6)
    expected = np.pad(values, [(0, 1), (1, 1), (8, 8)], constant_values=fill)[2:4, 0:7:2]
    assert_array_equal(fetched(sim, tensor, [-8, -1, 2], expected.nbytes).view("u2"), expected.ravel())


@pytest.mark.parametrize(
    ("mode", "atomicity", "pattern"),
    [(1, 0, [0, 1]), (2, 0, [0, 1, 2, 3]), (3, 0, range(8)), (3, 1, [0, 2, 4, 6]), (3, 3, [0, 4])],
)
@pytest.mark.parametrize("first_line", [0, 3])
def test_a_swizzle_follows_the_manuals_table(sim, mode, atomicity, pattern, first_line):
    """The table's line i starts with chunk `pattern[i]`, and is the numbers 0 to 7 xor that."""
    x = sim.array(values := numbered(64 >> mode, 8 << mode))
    tensor = tensor_map(x, x.shape[::-1], swizzle_mode=mode, swizzle_atomicity=atomicity)
    expected = [
        line[np.arange(8) ^ pattern[i % len(pattern)]] for i, line in enumerate(values.reshape(8, 8, 8), first_line)
    ]
    assert_array_equal(fetched(sim, tensor, [0, 0], 1024, offset=128 * first_line).view("u2"), np.ravel(expected))


def test_gather4_takes_four_rows(sim):
    x = sim.array(values := numbered(10, 16))
    out = fetched(sim, tensor_map(x, [8, 1]), [8, 2, 5, 0, 9], 64, mode="tile::gather4")
    assert_array_equal(out.view("u2"), values[[2, 5, 0, 9], 8:].ravel())


@pytest.mark.parametrize("stride", [1, 2])
def test_im2col_takes_one_tap_of_a_padded_convolution(sim, stride):
    x = sim.array(values := numbered(2, 5, 6, 8))
    taps = np.pad(values, [(0, 1), (1, 1), (1, 1), (0, 0)])[:, 2:7:stride, 0:6:stride]
    corners = {"lower_corner": -1, "upper_corner": -1, "element_stride": [1, stride, stride, 1, 1]}
    out = fetched(
        sim, tensor_map(x, [8, 20], **corners), [0, -1 + stride, -1 + stride, 0], 320, mode="im2col", offsets=[0, 2]
    )
    assert_array_equal(out.view("u2").reshape(-1, 8), taps.reshape(-1, 8)[taps.shape[2] + 1 :][:20])


@pytest.mark.parametrize(("elemtype", "bits", "kept"), [(13, 4, 8), (14, 4, 16), (15, 6, 16)])
def test_packed_elements_are_padded_in_groups_of_16(sim, elemtype, bits, kept):
    x = sim.array(values := numbered(2, 16 * bits, dtype=np.uint8))
    out = fetched(sim, tensor_map(x, [128, 2], bits, elemtype=elemtype), [0, 0], 16 * kept, counted=values.size)
    assert_array_equal(out.reshape(16, kept)[:, : 2 * bits], values.reshape(16, -1))


@pytest.mark.parametrize(
    ("changes", "start", "size", "message"),
    [
        ({"rank": 2}, 0, 64, "has 3 dimensions, not 2"),
        ({}, 3, 64, "misaligned"),
        ({}, 0, 32, "outside the variable"),
        ({}, 0, 128, "a deadlock"),
        ({"global_dim": [16, 99, 0, 0, 0]}, 0, 64, "past the end of a buffer"),
        ({"swizzle_mode": 3}, 0, 64, "needs the two to be equal"),
    ],
)
def test_a_wrong_copy_is_a_fault(sim, changes, start, size, message):
    x = sim.array(numbered(4, 16))
    with pytest.raises(KernelFault, match=message):
        fetched(sim, tensor_map(x, [16, 2], **changes), [start, 3], size)


def test_a_cluster_shares_one_multicast_copy_and_sums_into_global_memory(sim):
    @kernel(block=32, cluster=3)
    def spread(k, out: Ptr[s32], x: Ptr[s32], blocks: Reg[u32]):
        tile, mbarrier, rank = k.shared(s32, 32), new_mbarrier(k), k.special("%cluster_ctarank")
        with k.if_(k.tid.x == 0):
            k.mbarrier_arrive_expect_tx(mbarrier, 128)
            source, mask = x + 32 * k.clusterid.x, k.cvt("u16", blocks)
            k.cp_async_bulk(tile, source, 128, mbarrier, blocks=mask, when=rank == 1)
        wait(k, mbarrier)
        k.st(tile + k.tid.x, k.ld(tile + k.tid.x) << rank)
        k.fence_proxy("async")
        k.bar_sync()
        k.cp_reduce_async_bulk("add", out, tile, 128, to=s32, when=k.tid.x == 0)

    function, x = load(sim, spread), numbered(2, 32, dtype=np.int32)
    assert_array_equal(launch(sim, function, np.ones(32, "i4"), x, 0b111, grid=6), 1 + 7 * x.sum(axis=0))
    for blocks, message in [(0b011, r"block \(2, 0, 0\) is in a loop that can never end"), (0b1111, "a cluster of 3")]:
        with pytest.raises(KernelFault, match=message):
            launch(sim, function, np.ones(32, "i4"), x, blocks, grid=6)


def test_an_asynchronous_store_reaches_the_next_block(sim):
    @kernel(block=32, cluster=2)
    def swap(k, out: Ptr[u32]):
        tile, mbarrier, other = k.shared(u32, 32), new_mbarrier(k, 32), k.special("%cluster_ctarank") ^ 1
        k.st_async(k.mapa(tile + k.tid.x, other), 100 * k.ctaid.x + k.tid.x, k.mapa(mbarrier, other))
        k.mbarrier_arrive_expect_tx(mbarrier, 4)
        wait(k, mbarrier)
        k.st(out + 32 * k.ctaid.x + k.tid.x, k.ld(tile + (31 - k.tid.x)))

    expected = 100 * np.array([1, 0, 3, 2])[:, None] + np.arange(32)[::-1]
    assert_array_equal(launch(sim, load(sim, swap), Empty((4, 32), "u32"), grid=4), expected)
