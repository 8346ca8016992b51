"""Warp-wide instructions that no other compiler's PTX here bears witness to, against the manual's formulas."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.launching import Empty, launch
from support.running import apply, run

from ptxgen import Ptr, Simulator, b32, f32, kernel, s32, u32
from ptxgen.toolchain.ptxas import assemble

GROUP, MEMBER = np.divmod(np.arange(32), 4)


def test_movmatrix_transposes(device):
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8)
    moved = apply(device, lambda k, x: k.movmatrix(x), b32, (b32, np.tile(matrix.view("u4").ravel(), 4)))
    assert_array_equal(moved[:32].view("u2").reshape(8, 8), matrix.T)


@pytest.mark.parametrize(("op", "reduce"), [("add", np.sum), ("min", np.min), ("xor", np.bitwise_xor.reduce)])
def test_redux_keeps_to_its_members(sim, op, reduce):
    x, members = np.random.default_rng(0).integers(-99, 99, 128), np.tile([0x55555555, 0xAAAAAAAA], 64)
    ours = apply(sim, lambda k, x, members: k.redux(op, x, members), s32, (s32, x), (u32, members))
    assert_array_equal(ours.reshape(4, 16, 2), np.repeat(reduce(x.reshape(4, 16, 2), axis=1)[:, None], 16, axis=1))


def test_elect_picks_the_first_member_that_is_there(sim):
    body = """setp.lt.u32 %p0, %t, 3; @%p0 ret; elect.sync %r0|%p1, 0xFFFFFFF8; selp.u32 %r1, 100, 0, %p1;
        add.u32 %r0, %r0, %r1; st.global.u32 [%out], %r0;"""
    assert run(sim, body, threads=6) == [0, 0, 0, 103, 3, 3]


def test_alloca_gives_each_thread_room_of_its_own(device):
    body = """.reg .b64 a, b; alloca.u64 a, 4; alloca.u64 b, 8, 16; st.local.u32 [a], %t; st.local.u32 [b+4], 7;
        ld.local.u32 %r0, [a]; ld.local.u32 %r1, [b+4]; add.u32 %r0, %r0, %r1; st.global.u32 [%out], %r0;"""
    assert run(device, body, threads=3) == [7, 8, 9]


@pytest.mark.parametrize("selector", range(4))
def test_a_sparse_mma_takes_its_metadata_from_the_selected_member(selector):
    rng = np.random.default_rng(selector)
    kept, b = rng.integers(-3, 4, (16, 4, 2)).astype("f2"), rng.integers(-3, 4, (8, 16)).astype("f2")
    places, a = np.sort(rng.random((16, 4, 4)).argsort()[..., :2]), np.zeros((16, 4, 4))
    np.put_along_axis(a, places, kept, axis=2)
    codes = places.reshape(16, 8) @ 4 ** np.arange(8)
    metadata = np.where(selector == MEMBER, codes[GROUP] | codes[GROUP + 8] << 16, 0xEEEEEEEE)
    words = [kept.view("u4")[GROUP + half, MEMBER, 0] for half in (0, 8)]
    words += [*(b.view("u4")[GROUP, MEMBER + half] for half in (0, 4)), metadata]

    @kernel(block=32)
    def product(k, out: Ptr[f32], x: Ptr[b32]):
        held = [k.ld(x + 32 * i + k.tid.x) for i in range(5)]
        sums = k.mma_sp("m16n8k16", held[:2], held[2:4], [0.0] * 4, held[4], selector, types=("f16", "f16"))
        k.st(out + 4 * k.tid.x, sums)

    sim = Simulator("sm_80", sanitize=True)
    assemble(program := product.build("sm_80"))
    out = launch(sim, sim.load(program), Empty((8, 4, 2, 2), "f32"), np.array(words, "u4"), grid=1)
    assert_array_equal(out.transpose(2, 0, 1, 3).reshape(16, 8), a.reshape(16, 16) @ b.T)


@pytest.mark.parametrize("to", ["bf16x2", "e4m3x4"])
def test_stochastic_rounding_is_unbiased_and_picks_a_neighbour(to):
    value, random = 1.3, np.random.default_rng(0).integers(0, 2**32, 8192, np.uint32)

    def first(k, bits):
        x = k.mov(f32, value)
        rounded = k.cvt(to, *([[x] * 4] if to == "e4m3x4" else [x, x]), bits, rounding="rs")
        return k.convert(f32, rounded)[0]

    results = apply(Simulator("sm_100a"), first, f32, (b32, random))
    low, high = np.unique(results)
    assert low < value < high
    assert abs(results.mean() - value) < 0.03 * (high - low)
