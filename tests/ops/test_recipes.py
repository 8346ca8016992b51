"""The named recipes, against the libraries that they are named for."""

import numpy as np
import pytest
import torch
from compressed_tensors.compressors.mx_utils import compress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from support.products import varied
from support.recipes import codes_of, maxima
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
from torchao.prototype.mx_formats.utils import to_blocked

from ptxgen import Simulator, ops
from ptxgen.formats import get_scheme

MX = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp6": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
}
DTYPES = [torch.bfloat16, torch.float32]
TARGETS = ["sm_80", "sm_90a", "sm_120a"]


def hard_rows(dtype, finite=False):
    """Zeros, an outlier, subnormals, ties, the ends of the range, each bf16 mantissa as the largest; inf and NaN."""
    ramp, ties = np.linspace(-1, 1, 128), [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]
    rows = [ramp * 0, np.where(ramp == 1, 3000, ramp / 1000), ramp * 2.0**-126, ramp * 2.0**-131, ramp * 2.0**-118]
    rows += [
        np.resize([*ties, *np.negative(ties)], 128),
        np.append(448, np.arange(127) + 16.5) * np.sign(ramp),
        ramp * 1e-9,
    ]
    rows += [*(np.resize(ramp[::4], 128) * (1 + np.arange(128).reshape(32, 4) / 128).repeat(32, axis=1))]
    rows += [*varied(np.random.default_rng(0), 90, 128)]
    if not finite:
        rows += [ramp * 3e38, *(np.where(np.arange(128) == 40, value, ramp) for value in (np.inf, -np.inf, np.nan))]
    return torch.tensor(np.array(rows), dtype=dtype)


@pytest.fixture(scope="module")
def weights(smollm2):
    return torch.from_numpy(smollm2("model.layers.11.mlp.down_proj.weight").astype(np.float32)).bfloat16()


def bits(tensor):
    return tensor.contiguous().view(torch.uint8).numpy()


def but_nans(data, x):
    """The bytes that hold no NaN's code. That has no value in fp4 and fp6, and in fp8 no fixed sign."""
    return bits(data)[~x.isnan().reshape(*data.shape, -1).any(-1).numpy()]


def assert_equals_torchaos_mx(x, name, recipe, device):
    scales, data = to_mx(
        x, MX[name], 32, {"floor": ScaleCalculationMode.FLOOR, "up": ScaleCalculationMode.RCEIL}[recipe]
    )
    q = ops.quantize(x, name, recipe=recipe, device=device)
    np.testing.assert_array_equal(bits(q.scales), bits(scales))
    np.testing.assert_array_equal(bits(q.stored_scales), to_blocked(scales.view(torch.uint8)).numpy())
    nans = (
        x
        if recipe == "floor"
        else x * 0 * 0 + x.reshape(-1, 32).amax(1).clamp(0, 0).repeat_interleave(32).view(x.shape)
    )
    nans = torch.where(x.isinf(), 0, nans)
    np.testing.assert_array_equal(but_nans(q.data, nans), but_nans(data, nans))
    for dtype in DTYPES:
        expected = to_dtype(data, scales, MX[name], 32, dtype)
        torch.testing.assert_close(ops.dequantize(q, out_dtype=dtype), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("recipe", ["floor", "up"])
@pytest.mark.parametrize("name", MX)
@pytest.mark.sweep(3)
def test_hard_rows_equal_torchaos_mx(name, recipe, dtype):
    for target in TARGETS:
        assert_equals_torchaos_mx(hard_rows(dtype), name, recipe, Simulator(target))


@pytest.mark.parametrize("recipe", ["floor", "up"])
@pytest.mark.parametrize("name", MX)
@pytest.mark.sweep(3)
def test_real_weights_equal_torchaos_mx(device, weights, name, recipe):
    assert_equals_torchaos_mx(weights, name, recipe, device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_recipe_torchao_follows_its_nvfp4_at_an_infinity_too(device, dtype):
    x = hard_rows(dtype)
    scales, data = nvfp4_quantize(x, 16, torch.tensor(0.01))
    q = ops.quantize(x, "nvfp4", recipe="torchao", global_scale=0.01, device=device)
    np.testing.assert_array_equal(bits(q.scales) & 0x7F, bits(scales) & 0x7F)
    nans = scales.float().repeat_interleave(16, 1)
    np.testing.assert_array_equal(but_nans(q.data, nans), but_nans(data, nans))


PRESETS = {
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
    "mxfp6": "MXFP6A16",
    "mxfp8": "MXFP8A16",
    "fp8": "FP8",
    "fp8_token": "FP8_DYNAMIC",
    "fp8_block": "FP8_BLOCK",
    "int8,value=q8f": "W8A16",
    "int4,value=q4f,granularity=128": "W4A16",
}


def assert_equals_compressed_tensors(x, name, device):
    scheme = get_scheme(name)
    args: QuantizationArgs = preset_name_to_scheme(PRESETS[name], ["Linear"]).weights
    largest = torch.from_numpy(maxima(x.float().numpy(), scheme)).to(x.dtype)
    inverse = generate_gparam(x.min().reshape(1), x.max().reshape(1)) if scheme.two_level else None
    scales = calculate_qparams(-largest, largest, args, inverse)[0].to(x.dtype)
    codes = quantize(x.clone(), scales, None, args, global_scale=inverse)

    q = ops.quantize(x, scheme, recipe="compressed-tensors", device=device)
    if scheme.scale == "ue8m0":
        np.testing.assert_array_equal(bits(q.scales), compress_mx_scale(scales, torch.uint8).numpy())
    else:
        np.testing.assert_array_equal(q.scales.float().numpy(), scales.float().numpy())
    if scheme.value == "e2m1":
        np.testing.assert_array_equal(bits(q.data), pack_fp4_to_uint8(codes).numpy())
    elif scheme.value == "e4m3":
        np.testing.assert_array_equal(but_nans(q.data, codes), but_nans(codes.to(torch.float8_e4m3fn), codes))
    else:
        known = ~codes.isnan().numpy()
        np.testing.assert_array_equal(codes_of(q)[known], codes.float().numpy()[known])
    assert inverse is None or q._home.give(q._buffers[2]).tolist() == [(1 / inverse).item(), inverse.item()]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.sweep(4)
def test_hard_rows_and_real_weights_equal_compressed_tensors(device, weights, name, dtype):
    # It has no MX scale for a group that is not finite, nor an fp4 code for NaN.
    assert_equals_compressed_tensors(hard_rows(dtype, finite="fp4" in name or "mx" in name), name, device)
    assert_equals_compressed_tensors(torch.zeros(2, 128, dtype=dtype), name, device)
    assert_equals_compressed_tensors(weights.to(dtype) * (1.001 if dtype == torch.float32 else 1), name, device)
