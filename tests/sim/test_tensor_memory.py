"""Typed `tcgen05` calls: the mistakes that the builder and the sanitiser find, and forms that no compiler writes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ptxgen import Ptr, Simulator, b32, f16, kernel, u32, u64
from ptxgen.errors import BuildError, KernelFault, TargetError
from ptxgen.toolchain.ptxas import assemble

COLUMNS = 128


class Block:
    """Four warps with an allocation, an mbarrier, and two matrices of ones in shared memory. Steps can be left out."""

    def __init__(self, k, out, skip):
        self.k, self.out, self.skip, self.phase = k, out, skip, 0
        self.ones, self.barrier, slot = k.shared(f16, 128 * 16, align=128), k.shared(u64, 1), k.shared(u32, 1)
        with k.if_(k.tid.x < 32):
            k.tcgen05_alloc(slot, COLUMNS)
        with k.if_(k.tid.x == 0):
            k.mbarrier_init(self.barrier, 1)
        self.fill(1.0)
        self.address = k.ld(slot)
        self.start = k.tmem(self.address)
        self.own = k.tmem(self.address, lane=0 if skip == "own lanes" else k.tid.x // 32 * 32)
        self.matrix = k.tcgen05_matrix_descriptor(self.ones, stride=256, leading=128)

    def fill(self, value):
        for i in range(16):
            self.k.st(self.ones + 16 * self.k.tid.x + i, value)
        if self.skip != "proxy fence":
            self.k.fence_proxy("async")
        self.k.bar_sync()

    def descriptor(self, n=64, **fields):
        return self.k.tcgen05_instruction_descriptor("f16", **{"m": 128, "n": n, "types": f16} | fields)

    def issue(self, work):
        k = self.k
        with k.if_(k.tid.x == 0):
            work()
            k.tcgen05_commit(self.barrier)
        if self.skip != "mbarrier":
            with k.loop():
                k.break_(when=k.mbarrier_try_wait_parity(self.barrier, self.phase))
        self.phase ^= 1

    def multiply(self, add=False, **options):
        self.k.tcgen05_mma(self.start, self.matrix, self.matrix, self.descriptor(), add, kind="f16", **options)

    def store(self, value):
        self.k.tcgen05_st("32x32b", self.own, [value] * 64)
        if self.skip != "wait::st":
            self.k.tcgen05_wait_st()
        self.k.bar_sync()

    def close(self, column=0):
        k = self.k
        values = k.tcgen05_ld("32x32b", self.own + column, 64)
        if self.skip != "wait::ld":
            k.tcgen05_wait_ld()
        for i in range(0, 64, 4):
            k.st(self.out + 64 * k.tid.x + i, values[i : i + 4])
        if self.skip != "last barrier":
            k.bar_sync()
        if self.skip != "dealloc":
            with k.if_(k.tid.x >= 96):
                k.tcgen05_dealloc(self.address, COLUMNS)


def run(body, skip=None, column=0):
    @kernel(block=128)
    def product(k, out: Ptr[b32]):
        block = Block(k, out, skip)
        body(block)
        block.close(column)

    sim, program = Simulator("sm_100a", sanitize="strict"), product.build("sm_100a")
    out = sim.empty((128, 64), "f32")
    sim.load(program).launch(out, grid=1)
    assert not assemble(program).warnings
    return out.numpy()


def accumulate(block):
    block.store(block.k.mov(b32, 0x41000000))  # 8.0
    block.issue(lambda: block.multiply(True))


def test_an_mma_adds_to_what_was_stored():
    assert_array_equal(run(accumulate), 24)


@pytest.mark.parametrize(
    ("skip", "finding"),
    [
        ("mbarrier", "before the tcgen05.mma of thread .* is known to have finished"),
        ("wait::st", "Run tcgen05.wait::st"),
        ("wait::ld", "frees .* before the tcgen05.ld"),
        ("last barrier", "frees .* before the tcgen05.ld"),
        ("own lanes", "outside its warp's lanes"),
        ("dealloc", "never freed"),
        ("proxy fence", "no proxy fence"),
    ],
)
def test_a_step_left_out_is_a_finding_at_its_python_line(skip, finding):
    with pytest.raises(KernelFault, match=finding) as caught:
        run(accumulate, skip)
    assert "test_tensor_memory.py" in caught.value.where


def test_columns_past_the_allocation_are_a_finding():
    with pytest.raises(KernelFault, match=r"column 128 .* outside its allocation"):
        run(accumulate, column=96)


def test_adding_to_columns_that_nothing_wrote_is_a_finding():
    with pytest.raises(KernelFault, match=r"tensor memory .* uninitialised"):
        run(lambda block: block.issue(lambda: block.multiply(True)))


def test_a_barrier_does_not_make_an_operand_safe_to_overwrite():
    def body(block):
        with block.k.if_(block.k.tid.x == 0):
            block.multiply()
        block.k.bar_sync()
        block.fill(2.0)
        block.issue(lambda: None)

    with pytest.raises(KernelFault, match=r"run tcgen05\.commit"):
        run(body)


def test_disabled_lanes_keep_their_values_and_the_others_are_scaled():
    def body(block):
        block.store(block.k.mov(b32, 0x41000000))
        block.issue(lambda: block.multiply(True, disabled_lanes=[0, 0xFFFF, 0, 0], input_scale=2))

    assert_array_equal(run(body)[:, 0], [18] * 32 + [8] * 16 + [18] * 80)


def test_a_weight_stationary_mma_with_a_negated_operand():
    def body(block):
        descriptor = block.descriptor(negate_a=True)
        block.issue(
            lambda: block.k.tcgen05_mma_ws(block.start, block.matrix, block.matrix, descriptor, False, kind="f16")
        )

    assert_array_equal(run(body), -16)


def test_a_shift_moves_eight_columns_by_a_lane_within_each_quarter():
    def body(block):
        block.store(block.k.tid.x)
        block.issue(lambda: block.k.tcgen05_shift(block.start))

    lanes, out = np.arange(128), run(body).view(np.uint32)
    assert_array_equal(out[:, 7], np.where(lanes % 32 == 31, lanes, lanes + 1))
    assert_array_equal(out[:, 8], lanes)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda b: b.descriptor(n=260), "n must be 8 to 256 in steps of 8, not 260"),
        (lambda b: b.descriptor(types="e4m3"), "a must be f16 or bf16 for kind::f16"),
        (lambda b: b.descriptor(types="bf16", to=f16), "d must be f32 for bf16"),
        (lambda b: b.descriptor(saturate=True), "saturate does not exist"),
        (lambda b: b.k.tcgen05_matrix_descriptor(b.ones, stride=100), "stride must be .* in steps of 16"),
        (lambda b: b.k.tcgen05_matrix_descriptor(b.ones + 4, stride=128), "aligned to 16"),
        (lambda b: b.k.tcgen05_matrix_descriptor(b.out, stride=128), "shared memory"),
        (lambda b: b.k.tcgen05_mma(b.start, b.matrix, b.matrix, b.descriptor(m=256), False, kind="f16"), "64 or 128"),
        (lambda b: b.k.tcgen05_ld("32x32b", b.ones, 1), "pointer to tmem"),
        (lambda b: b.k.tmem(b.address, column=512), "0 to 511"),
    ],
)
def test_a_wrong_operand_is_refused_at_its_python_line(body, message):
    with pytest.raises(BuildError, match=message) as caught:
        run(body)
    assert "test_tensor_memory.py" in caught.value.where


def test_a_target_without_tensor_memory_is_refused():
    @kernel(block=32)
    def nothing(k):
        k.tmem(0)

    with pytest.raises(TargetError, match="sm_100"):
        nothing.build("sm_120a")
