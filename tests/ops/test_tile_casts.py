"""`per_token_cast` and its kin."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support.paths import outside
from support.products import varied
from support.recipes import assert_same_bits, codes_of, maxima, spread

from ptxgen import Simulator, kernels, ops
from ptxgen.errors import InputError


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_120a", "cuda"])
@pytest.mark.sweep(3)
def test_all_48_results_equal_tilekernels(target, request):
    device = request.getfixturevalue("ptx_gpu") if target == "cuda" else Simulator(target, sanitize="strict")
    known = np.load(outside("per_token_cast.npz"))
    cases = [key.removesuffix("/data") for key in known if key.endswith("/data") and not key.startswith("in/")]
    assert len(cases) == 48
    for case in cases:
        source, to, group, rule = case.split("/")
        if "_" in source:
            parts = known[f"in/{source}/data"], known[f"in/{source}/scales"]
            x = ops.QuantizedTensor.from_parts(source.replace("_", ",granularity="), *parts, device=device)
        else:
            x = known[f"in/{source}"].view(ml_dtypes.bfloat16 if source == "bf16" else np.float32)
        options = {"group": int(group), "round_scales": rule == "pow2", "device": device}
        t = ops.per_token_cast(x, to, **options)
        np.testing.assert_array_equal(t.data.view(np.uint8), known[f"{case}/data"], case, strict=True)
        np.testing.assert_array_equal(t.scales, known[f"{case}/scales"], case, strict=True)
        if rule == "pow2":
            t = ops.per_token_cast(x, to, **options, packed_scales=True, tma_aligned=True)
            np.testing.assert_array_equal(t.data.view(np.uint8), known[f"{case}/data"], case)
            np.testing.assert_array_equal(
                t.stored_scales.T, np.pad(known[f"{case}/packed"], [(0, 3), (0, 0)]), strict=True
            )


@pytest.mark.parametrize("round_scales", [False, True])
@pytest.mark.parametrize("to", ["e4m3", "e2m1"])
@pytest.mark.parametrize(
    ("cast", "options", "block"),
    [
        (ops.per_token_cast, {"group": 16}, (1, 16)),
        (ops.per_token_cast, {"group": None, "tma_aligned": True}, (1, None)),
        (ops.per_block_cast, {"block": (32, 32), "tma_aligned": True}, (32, 32)),
        (ops.per_block_cast, {}, (128, 128)),
        (ops.per_channel_cast, {}, (128, 1)),
        (ops.per_channel_cast, {"group": None}, (None, 1)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_each_cast_follows_the_recipe_and_casts_back(device, cast, options, block, to, round_scales):
    x = varied(np.random.default_rng(0), 133, 144, ml_dtypes.bfloat16)
    x[:, 7], x[5] = 0, 0
    t, x = cast(x, to, round_scales=round_scales, device=device, **options), x.astype(np.float32)
    assert t.scheme.granularity == block
    top, least, dtype = {
        "e4m3": (448, 1e-4, ml_dtypes.float8_e4m3fn),
        "e2m1": (6, 6 * 2.0**-126, ml_dtypes.float4_e2m1fn),
    }[to]
    largest = np.maximum(maxima(x, t.scheme), np.float32(least))
    scales = np.exp2(np.ceil(np.log2(largest.astype(float) / top))).astype("f4") if round_scales else largest / top
    codes = (x * spread(1 / scales if round_scales else top / largest, t.scheme, x.shape)).clip(-top, top).astype(dtype)
    assert_same_bits(t.scales, scales)
    assert_same_bits(codes_of(t), codes.astype(np.float32))
    assert_same_bits(ops.dequantize(t), codes.astype(np.float32) * spread(scales, t.scheme, x.shape))


@pytest.mark.parametrize("value", ["e4m3", "e2m1"])
def test_a_quantised_inputs_maximum_is_taken_on_pairs_of_halves(value):
    program = kernels.per_token_cast.build("sm_90a", dtype=f"{value},granularity=32x32")
    assert program.ptx.count("abs.f16x2") >= 28
    assert ("e2m1 to f16" in program.manifest.fallbacks) == (value == "e2m1")


def test_they_compile_with_torch():
    def twice(x):
        first = ops.per_block_cast(x, block=(32, 32))
        return ops.dequantize(
            ops.per_token_cast(first, "e2m1", group=32, round_scales=True, packed_scales=True, seed=1)
        )

    x = torch.from_numpy(varied(np.random.default_rng(0), 40, 64))
    assert torch.equal(torch.compile(twice, fullgraph=True, backend="aot_eager")(x), twice(x))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["e5m2"], {}, "Choose from: e4m3, e2m1"),
        ([], {"packed_scales": True}, "pass round_scales=True"),
        ([], {"group": 0}, "A granularity is"),
    ],
)
def test_bad_options_are_refused(arguments, options, message):
    with pytest.raises(InputError, match=message):
        ops.per_token_cast(np.ones((1, 128), np.float32), *arguments, **options)
