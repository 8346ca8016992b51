"""PTX that other compilers wrote. This is the evidence that the simulator reads PTX as the hardware does."""

import ml_dtypes
import numpy as np
import pytest
from support.native import nvcc
from support.nvfp4 import decode
from support.paths import outside
from triton_gemm import triton_ptx

from ptxgen import Simulator
from ptxgen.errors import UnsupportedError
from ptxgen.runtime.case import Buffer, Case


@pytest.mark.parametrize(
    "name",
    [
        "triton_nvfp4_gemm_sm120",
        "triton_mxfp4_gemm_sm120",
        "triton_mxfp8_gemm_sm120",
        "triton_scan_sm89",
        "triton_softmax_sm80",
        "nvcc_collatz_sm75",
        "nvcc_to_fp4_sm120a",
        "nvcc_to_fp8_sm80",
        "nvcc_transpose_sm80",
        "nvcc_calls_sm90",
        "nvcc_pair_absmax_sm90",
        "triton_attention_sm120",
        "triton_bf16_gemm_sm90",
        "triton_fp16_gemm_sm80",
        "triton_fp8e4nv_gemm_sm89",
    ],
)
def test_a_reference_case_gives_numpys_answer(name):
    case = Case.read(outside(f"cases/{name}/case.json"))
    buffers = case.run(Simulator(case.program.target, sanitize=True))
    expecting = {
        i: arg.expectation for i, arg in enumerate(case.arguments) if isinstance(arg, Buffer) and arg.expectation
    }
    assert [expectation.difference(buffers[i]) for i, expectation in expecting.items()] == [None]


def test_tritons_nvfp4_gemm_compiled_here_gives_numpys_answer(fp4_device):
    random, (m, n, k) = np.random.default_rng(0), (256, 128, 384)
    a, b = (random.integers(0, 256, (rows, k // 2), np.uint8) for rows in (m, n))
    sa, sb = (random.choice([0.5, 1, 1.5, 2], (rows, k // 16)).astype(ml_dtypes.float8_e4m3fn) for rows in (m, n))
    out = fp4_device.empty((m, n), "f32")
    function = fp4_device.load(triton_ptx(tile_n=128, warps=4, stages=3, interleaved=False))
    function.launch(out, *map(fp4_device.array, (a, sa, b, sb)), n, k // 128, 0, 0, grid=(2, 1), shared=65536)
    np.testing.assert_array_equal(out.numpy(), decode(a, sa) @ decode(b, sb).T)


def test_nvccs_divergent_reduction_gives_numpys_answer(device, tmp_path):
    source = """extern "C" __global__ void digit_sums(unsigned *total, const int *x) {
        __shared__ int partial[4];
        int sum = 0;
        for (int v = x[blockIdx.x * blockDim.x + threadIdx.x]; v != 0; v /= 7) sum += abs(v % 7);
        for (int d = 16; d > 0; d /= 2) sum += __shfl_down_sync(~0u, sum, d);
        if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
        __syncthreads();
        if (threadIdx.x == 0) total[blockIdx.x] = partial[0] + partial[1] + partial[2] + partial[3];
    }"""
    x = (
        np.random.default_rng(0).integers(-(2**31) + 1, 2**31, (3, 128), np.int32)
        >> np.arange(128, dtype=np.int32) % 31
    )
    total = device.empty(3, "u32")
    device.load(nvcc(source, tmp_path, "-arch=sm_75")).launch(total, device.array(x), grid=3, block=128)
    assert total.numpy().tolist() == [sum(int(d) for v in row for d in np.base_repr(abs(v), 7)) for row in x]


def test_what_the_simulator_cannot_run_is_refused_by_name_and_line():
    with pytest.raises(UnsupportedError, match=r"kernel\.ptx:201: fence\.proxy\.async"):
        Case.read(outside("cases/triton_bf16_gemm_sm90/case.json")).run(Simulator("sm_90a"))
