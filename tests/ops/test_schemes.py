"""Every kind of scheme and shape, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from support.recipes import assert_same_bits, codes_of, reference, spread

from ptxgen import Simulator, ops
from ptxgen.errors import InputError
from ptxgen.formats import SCHEMES, Scheme
from ptxgen.formats.schemes import LAYOUTS, SCALE_TYPES, VALUES
from ptxgen.kernels.cast.plan import dequantize_launch, quantize_launch
from ptxgen.toolchain.ptxas import assemble

DTYPES = [ml_dtypes.bfloat16, np.float16, np.float32]
SIMULATORS = [
    Simulator(target, sanitize="strict") for target in ("sm_75", "sm_80", "sm_86", "sm_90a", "sm_100a", "sm_120a")
]
GRANULARITIES = [
    "tensor",
    "row",
    "column",
    1,
    2,
    16,
    32,
    48,
    128,
    4096,
    (128, 128),
    (32, 32),
    (3, 5),
    (64, 1),
    (256, 8),
]


def values(random, shape, dtype):
    sizes = 2.0 ** random.uniform(-3, 3, (*shape[:-1], 1)) * 2.0 ** random.uniform(-3, 3, shape[-1])
    return (random.normal(size=shape) * sizes * (random.random(shape) > 0.05)).astype(dtype)


def check(device, scheme, x, out_dtype=np.float32):
    q = ops.quantize(x, scheme, device=device)
    codes, scales, outer = reference(x, q.scheme)
    assert q.scales.shape == q.scheme.scale_shape(x.shape)
    assert_same_bits(q.scales.astype(np.float32).reshape(scales.shape), scales)
    assert_same_bits(codes_of(q), codes)
    restored = (codes * spread(outer * scales, q.scheme, codes.shape)).astype(out_dtype).reshape(x.shape)
    assert_same_bits(ops.dequantize(q, out_dtype=out_dtype).astype(np.float32), restored.astype(np.float32))
    return q


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sweep(4)
def test_each_preset_follows_its_recipe(device, name, dtype):
    check(device, name, values(np.random.default_rng(0), (130, 160), dtype), dtype)


def random_case(random):
    def pick(choices):
        return choices[random.integers(len(choices))]

    while True:
        options = {"store": pick(["", "u32"]), "axis": pick([-1, -1, -2]), "two_level": random.random() < 0.3}
        options |= {"layout": pick(LAYOUTS), "packed_scales": random.random() < 0.3, "recipe": pick(["", "", "up"])}
        shape = pick([1, 5, 16, 48, 130, 272]), pick([1, 6, 16, 20, 64, 80, 144, 576, 1040, 2304])
        try:
            scheme = Scheme(pick(list(VALUES)), pick(GRANULARITIES), pick(SCALE_TYPES), **options)
            scheme.data_shape(shape)
        except InputError:
            continue
        if shape[0] * shape[1] < 200_000:
            return pick(SIMULATORS), scheme, values(random, shape, pick(DTYPES)), pick(DTYPES)


@pytest.mark.parametrize("seed", [*range(60), *(pytest.param(n, marks=pytest.mark.full) for n in range(60, 400))])
@pytest.mark.sweep(5)
def test_a_random_scheme_on_a_random_shape_follows_its_recipe_and_assembles(seed):
    sim, scheme, x, out_dtype = random_case(np.random.default_rng(seed))
    q = check(sim, scheme, x, out_dtype)
    if seed % 4 == 0:
        for launch in (quantize_launch, dequantize_launch):
            assert assemble(launch(scheme, q._dtype, x.shape).build(sim.target)).cubin


@pytest.mark.parametrize("scale", ["f32", "bf16", "f16", "ue4m3"])
def test_division_is_exact_at_ties_and_over_the_whole_range(device, scale):
    random = np.random.default_rng(0)
    sizes = (random.uniform(1, 2, (1024, 1)) * 2.0 ** random.integers(-148, 120, (1024, 1))).astype(np.float32)
    ties = (random.integers(-127, 127, (1024, 256)) + 0.5) * sizes
    x = (ties.astype(np.float32).view(np.int32) + random.integers(0, 3, ties.shape, np.int32)).view(np.float32)
    x[:, 0], x[:, 1] = 127 * sizes[:, 0], -0.0
    with np.errstate(over="ignore"):
        check(device, f"int8,scale={scale}", x)
        check(device, f"fp8_token,scale={scale}", x)


@pytest.mark.parametrize("columns", [7168, 32768, 40000])
def test_a_whole_row_of_any_length_has_one_scale(device, columns):
    check(device, "fp8_token", values(np.random.default_rng(0), (3, columns), ml_dtypes.bfloat16))


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.sweep(3)
def test_flat_batched_and_strided_inputs_read_like_plain_matrices(sim, name):
    x = values(np.random.default_rng(0), (256, 64), np.float32)
    plain = check(sim, name, x)
    for same in (np.asfortranarray(x), x.astype(">f4"), np.repeat(x, 2, axis=1)[:, ::2], x.reshape(2, 128, 64)):
        assert_same_bits(ops.dequantize(ops.quantize(same, name)), ops.dequantize(plain).reshape(same.shape))
    check(sim, name, x[0])


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0,), (2, 0, 32)])
def test_empty_inputs_keep_their_shape(name, shape):
    q = ops.quantize(np.ones(shape, np.float32), name)
    assert (q.scales.shape, ops.dequantize(q).shape) == (q.scheme.scale_shape(shape), shape)


@pytest.mark.parametrize(
    "source", ["nvfp4", "mxfp6", "fp8_block", "fp8", "int4", "e4m3,granularity=3x5", "mxfp4,layout=tma"]
)
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8", "fp8_token", "fp8", "q4f,granularity=column,axis=-2"])
@pytest.mark.sweep(5)
def test_a_quantised_input_gives_what_its_values_would(sim, source, scheme):
    q = ops.quantize(values(np.random.default_rng(0), (136, 96), np.float32), source, device=sim)
    direct, by_values = ops.quantize(q, scheme), ops.quantize(ops.dequantize(q), scheme)
    assert (direct.data.tobytes(), direct.scales.tobytes()) == (by_values.data.tobytes(), by_values.scales.tobytes())


def test_scales_are_written_in_any_layout_and_move_between_any_two(device):
    x = values(np.random.default_rng(0), (131, 224), np.float32)
    layouts = [("interleaved", False), ("plain", False), ("plain", True), ("tma", False), ("tma", True)]
    made = [check(device, SCHEMES["mxfp4"].but(layout=name, packed_scales=packed), x) for name, packed in layouts]
    plain = made[1].stored_scales.view(np.uint8)
    words = np.pad(plain, [(0, 0), (0, 1)]).view(np.int32)
    stored = [words, np.pad(plain.T, [(0, 0), (0, 13)]), np.pad(words.T, [(0, 0), (0, 1)])]
    for q, expected in zip(made[2:], stored, strict=True):
        np.testing.assert_array_equal(q.stored_scales.view(expected.dtype), expected, strict=True)
    for q in made:
        for (name, packed), other in zip(layouts, made, strict=True):
            assert q.with_layout(name, packed_scales=packed).stored_scales.tobytes() == other.stored_scales.tobytes()


def test_a_tensor_is_rebuilt_from_its_parts(device):
    q = ops.quantize(values(np.random.default_rng(0), (5, 64), np.float32), "nvfp4", device=device)
    for scheme, scales in [("nvfp4", q.stored_scales), ("nvfp4,layout=plain", q.scales.view(np.uint8))]:
        again = ops.QuantizedTensor.from_parts(scheme, q.data, scales, float(q.global_scale), device=device)
        assert_same_bits(ops.dequantize(again), ops.dequantize(q))
    with pytest.raises(InputError, match=r'scales must be \(512,\) of float8_e4m3fn, not \(5, 4\).*",layout=plain"'):
        ops.QuantizedTensor.from_parts("nvfp4", q.data, q.scales, 1.0)
    with pytest.raises(InputError, match=r"not .* of float8_e5m2"):
        ops.QuantizedTensor.from_parts("nvfp4", q.data, q.stored_scales.view(ml_dtypes.float8_e5m2), 1.0)
    with pytest.raises(InputError, match="takes a global_scale"):
        ops.QuantizedTensor.from_parts("nvfp4", q.data, q.stored_scales)


def test_a_calibrated_magnitude_stands_for_the_tensors(device):
    x = np.array([1, -2, 3, 1e30, -np.inf] + [0] * 11, np.float32)
    q = ops.quantize(x, "fp8", absmax=896, device=device)
    assert (q.scales.item(), ops.dequantize(q)[:5].tolist()) == (2, [1, -2, 3, 896, -896])
    assert ops.quantize(x, "nvfp4", absmax=5376, device=device).global_scale == 2


@pytest.mark.parametrize("name", [name for name in SCHEMES if name != "fp8"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.sweep(3)
def test_a_value_that_is_not_finite_spares_the_other_groups(device, name, value):
    clean = values(np.random.default_rng(0), (129, 64), ml_dtypes.bfloat16)
    clean[128, 3] = 0
    x = clean.copy()
    x[128, 3] = value
    ours, expected = (ops.dequantize(ops.quantize(each, name, device=device)) for each in (x, clean))
    assert_same_bits(ours[:128], expected[:128])
    assert not np.isfinite(ours[128, 3]) or ours[128, 3] > 1e38


@pytest.mark.parametrize(
    ("shape", "scheme", "options", "message"),
    [
        ((2, 48), "mxfp4", {}, "last axis must be a multiple of 32"),
        ((2, 3), "mxfp4,layout=plain", {}, "multiple of 2"),
        ((2, 12), "int4", {}, "multiple of 8"),
        ((4, 16), "int4,axis=-2", {}, "axis before the last must be a multiple of 8"),
        ((16,), "int4,axis=-2", {}, "2 or more axes"),
        ((), "fp8", {}, "1 or more axes"),
        ((2, 100, 16), "fp8_block", {}, "would straddle"),
        ((2**31, 16), "nvfp4", {}, "past the limit of 2147483647 rows"),
        ((2, 2**30), "fp8_token", {}, "past the limit"),
        ((32,), "mxfp4", {"recipe": "nearest"}, "use 'floor' or 'up'"),
        ((32,), "mxfp4", {"global_scale": 1.0}, "is for two levels"),
        ((32,), "int8", {"absmax": 1.0}, "has no scale for that"),
        ((32,), "fp8", {"absmax": -1}, "absmax must be"),
        ((32,), "fp8", {"seed": 0.5}, "A seed is"),
        ((32,), 4, {}, "A scheme is a name"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(shape, scheme, options, message):
    with pytest.raises(InputError, match=message):
        ops.quantize(np.broadcast_to(np.float16(1), shape), scheme, **options)


def test_matmul_takes_nvfp4_in_any_layout_or_recipe():
    x = values(np.random.default_rng(0), (3, 64), np.float32)
    q, plain = ops.quantize(x, "nvfp4"), ops.quantize(x, "nvfp4", layout="plain", recipe="torchao")
    assert_same_bits(ops.matmul(plain, q), ops.matmul(q, q))
