import ml_dtypes
import numpy as np
import pytest
from support.products import assert_is_product, varied

from ptxgen import ops
from ptxgen.errors import InputError, TargetError


def operand(rows, columns, device=None, dtype=np.float32):
    return ops.quantize(varied(np.random.default_rng([rows, columns]), rows, columns, dtype), "nvfp4", device=device)


@pytest.mark.parametrize("m", [1, 17, 130])
@pytest.mark.parametrize(("n", "k"), [(1, 64), (127, 128), (132, 320), (258, 448)])
def test_ragged_shapes_match_a_float64_product(fp4_device, m, n, k):
    qx, qw = operand(m, k, fp4_device), operand(n, k, fp4_device)
    assert_is_product(ops.matmul(qx, qw), qx, qw)


@pytest.mark.parametrize("m", [1, 17, 130])
def test_a_real_layer_matches_a_float64_product(fp4_device, smollm2, m):
    weights, embeddings = smollm2("model.layers.0.mlp.gate_proj.weight"), smollm2("model.embed_tokens.weight")
    assert weights.shape == (1536, 576)
    qx, qw = (ops.quantize(values, "nvfp4", device=fp4_device) for values in (embeddings[1000 : 1000 + m], weights))
    assert_is_product(ops.matmul(qx, qw, out_dtype="float32"), qx, qw)


@pytest.mark.parametrize("n", [36, 131])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_a_16_bit_result_is_the_f32_one_rounded(fp4_device, dtype, n):
    qx, qw = operand(17, 64, fp4_device, dtype), operand(n, 64, fp4_device)
    np.testing.assert_array_equal(ops.matmul(qx, qw), ops.matmul(qx, qw, out_dtype="f32").astype(dtype), strict=True)


@pytest.mark.parametrize(("x", "n"), [((2, 3, 64), 5), ((64,), 5), ((0, 64), 5), ((3, 64), 0), ((3, 0), 5)])
def test_batched_flat_and_empty_operands_follow_numpy(sim, x, n):
    random = np.random.default_rng(0)
    qx, qw = (ops.quantize(random.normal(size=shape).astype("f4"), "nvfp4", device=sim) for shape in (x, (n, x[-1])))
    assert_is_product(ops.matmul(qx, qw), qx, qw)


def test_operands_move_to_the_device_that_is_asked_for():
    qx, qw = operand(3, 64, "sim:sm_100a"), operand(4, 64, "sim:sm_103f")
    assert_is_product(ops.matmul(qx, qw, device="sim:sm_121a"), qx, qw)
    with pytest.raises(TargetError, match="gemm_nvfp4 cannot run on sim:sm_100a"):
        ops.matmul(qx, qw)


def test_bad_operands_are_refused_with_the_way_out():
    with pytest.raises(InputError, match=r"w must be \(N, 64\), not \(64, 128\)"):
        ops.matmul(operand(1, 64), operand(64, 128))
    with pytest.raises(InputError, match="K must be a multiple of 64, not 48; pad"):
        ops.matmul(operand(1, 48), operand(1, 48))
    with pytest.raises(InputError, match="w is a ndarray; quantise it first"):
        ops.matmul(operand(1, 64), np.ones((1, 64), "f4"))
    with pytest.raises(InputError, match="Did you mean 'float32'"):
        ops.matmul(operand(1, 64), operand(1, 64), out_dtype="flaot32")
