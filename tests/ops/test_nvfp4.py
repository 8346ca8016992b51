import ml_dtypes
import numpy as np
import pytest
import torch
from support.products import varied
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked

from ptxgen import Simulator, ops
from ptxgen.errors import InputError

DTYPES = [ml_dtypes.bfloat16, np.float16, np.float32]


def assert_equals_torchao(x, device, global_scale=None):
    source = torch.from_numpy(x.astype(np.float32))  # Exact, and what torchao does first.
    scale = per_tensor_amax_to_scale(source.abs().max()) if global_scale is None else torch.tensor(global_scale)
    theirs = NVFP4Tensor.to_nvfp4(source, per_tensor_scale=scale)
    ours = ops.quantize(x, "nvfp4", global_scale=global_scale, device=device)
    assert ours.global_scale == scale.numpy()
    np.testing.assert_array_equal(ours.data, theirs.qdata.view(torch.uint8).numpy())
    scales = theirs.scale.view(torch.uint8).reshape(len(x), -1)
    np.testing.assert_array_equal(ours.scales.view(np.uint8), scales.numpy())
    np.testing.assert_array_equal(ours.stored_scales.view(np.uint8), to_blocked(scales).numpy())
    np.testing.assert_array_equal(ops.dequantize(ours), theirs.dequantize(torch.float32).numpy())


@pytest.mark.parametrize("layer", ["0.mlp.gate_proj", "11.mlp.down_proj", "29.self_attn.k_proj"])
def test_real_weights_quantise_to_torchaos_bytes(device, smollm2, layer):
    assert_equals_torchao(smollm2(f"model.layers.{layer}.weight"), device)


@pytest.mark.full
@pytest.mark.parametrize("layer", range(30))
def test_every_mlp_matrix_of_the_model_quantises_to_torchaos_bytes(device, smollm2, layer):
    for name in ("gate", "up", "down"):
        assert_equals_torchao(smollm2(f"model.layers.{layer}.mlp.{name}_proj.weight"), device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 16), (130, 80), (257, 192)])
def test_ragged_shapes_quantise_to_torchaos_bytes(device, dtype, shape):
    assert_equals_torchao(varied(np.random.default_rng(shape), *shape, dtype), device)


@pytest.mark.parametrize("magnitude", [1, 1e-30, 1e30])
def test_hard_groups_quantise_to_torchaos_bytes(device, magnitude):
    ties = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]
    rows = [[0] * 16, [-0.0] * 16, [2688] + [1e-3] * 15, [1e-9, -1e-9] * 8, ties + [-tie for tie in ties]]
    assert_equals_torchao((np.array(rows) * magnitude).astype(np.float32), device)


@pytest.mark.parametrize("global_scale", [1e-4, 1.0, 1e3])
def test_a_calibrated_scale_clamps_as_torchaos_does(device, global_scale):
    assert_equals_torchao(varied(np.random.default_rng(0), 9, 64), device, global_scale)


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_target_without_fp4_gives_the_same_bytes(target, dtype):
    assert_equals_torchao(varied(np.random.default_rng(0), 130, 80, dtype), Simulator(target))


def test_the_largest_value_is_found_wherever_it_is(device):
    x = np.ones((4100, 1024), np.float16)  # More groups than the reduction has threads.
    x[-1, -1] = -5376
    assert ops.quantize(x, "nvfp4", device=device).global_scale == 2


@pytest.mark.parametrize("value", [0, 1e-45])
def test_a_tensor_of_zeros_comes_back_as_zeros(device, value):
    q = ops.quantize(np.full((2, 64), value, np.float32), "nvfp4", device=device)
    assert q.global_scale == 2.0**-121
    assert (q.scales == 2.0**-6).all()
    assert not q.data.any()
    assert not ops.dequantize(q).any()
    assert not ops.matmul(q, q).any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_turns_its_group_to_nan_and_spares_the_rest(device, dtype, value):
    clean = varied(np.random.default_rng(0), 3, 64, dtype)
    clean[1, 20] = 0
    x = clean.copy()
    x[1, 20] = value
    q, reference = (ops.quantize(values, "nvfp4", device=device) for values in (x, clean))
    expected = ops.dequantize(reference)
    expected[1, 16:32] = np.nan
    np.testing.assert_array_equal(ops.dequantize(q), expected)
    assert (q.scales.view(np.uint8)[1, 1], set(q.data[1, 8:16])) == (0x7F, {0x77})
    assert np.isnan(ops.matmul(q, reference, out_dtype="f32")).tolist() == [[False] * 3, [True] * 3, [False] * 3]


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_dequantising_to_16_bits_rounds_the_f32_result(device, dtype):
    q = ops.quantize(varied(np.random.default_rng(0), 5, 48), "nvfp4", device=device)
    np.testing.assert_array_equal(ops.dequantize(q, out_dtype=dtype), ops.dequantize(q).astype(dtype), strict=True)


def test_views_and_batches_read_like_plain_matrices():
    x = varied(np.random.default_rng(0), 12, 32)
    plain = ops.quantize(x, "nvfp4")
    for same in (np.asfortranarray(x), x.astype(">f4"), np.repeat(x, 2, axis=1)[:, ::2], x.reshape(3, 4, 32)):
        q = ops.quantize(same, "nvfp4")
        assert (q.data.shape, q.scales.shape) == ((*same.shape[:-1], 16), (*same.shape[:-1], 2))
        np.testing.assert_array_equal(ops.dequantize(q), ops.dequantize(plain).reshape(same.shape))


@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (16,), (0,)])
def test_empty_and_flat_inputs_keep_their_shape(shape):
    q = ops.quantize(np.ones(shape, np.float32), "nvfp4")
    assert q.scales.shape == (*shape[:-1], shape[-1] // 16)
    np.testing.assert_allclose(ops.dequantize(q), np.ones(shape, np.float32), rtol=1e-6, strict=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_torch_in_gives_torch_out(dtype):
    x = torch.from_numpy(varied(np.random.default_rng(0), 64, 64)).to(dtype).requires_grad_().T
    q, twin = ops.quantize(x, "nvfp4"), ops.quantize(x.detach().float().numpy(), "nvfp4")
    assert (q.data.dtype, q.scales.dtype, q.global_scale.shape) == (torch.uint8, torch.float8_e4m3fn, ())
    assert torch.equal(ops.dequantize(q), torch.from_numpy(ops.dequantize(twin)))
    assert torch.equal(ops.matmul(q, q), torch.from_numpy(ops.matmul(twin, twin)).to(dtype))
    assert ops.matmul(twin, q, out_dtype=torch.float16).dtype == torch.float16


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones((2, 16)), {}, "must be bfloat16, float16 or float32, not float64"),
        (torch.ones(2, 16, dtype=torch.int8), {}, "not int8"),
        (torch.ones(2, 16).to_sparse(), {}, "cannot be read as a dense array"),
        ("weights.npy", {}, "does not hold numbers"),
        (np.ones((2, 24), "f4"), {}, "multiple of 16"),
        (np.float32(1), {}, "1 or more axes"),
        (np.broadcast_to(np.float16(1), (2**31, 16)), {}, "limit of 2147483647 rows"),
        (np.ones(16, "f4"), {"scheme": "nvfp8"}, "Did you mean 'nvfp4'"),
        (np.ones(16, "f4"), {"global_scale": 0}, "global_scale must be"),
        (np.ones(16, "f4"), {"global_scale": np.nan}, "global_scale must be"),
        (np.ones(16, "f4"), {"device": "cudaa"}, "Did you mean 'cuda'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(x, options, message):
    with pytest.raises(InputError, match=message):
        ops.quantize(x, **{"scheme": "nvfp4", **options})
