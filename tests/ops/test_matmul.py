import numpy as np
import pytest
from support.products import ACTIVATIONS, DTYPES, assert_is_product, exact_values, operand, product_and_bound

from ptxgen import Simulator, ops
from ptxgen.errors import InputError
from ptxgen.formats import SCHEMES
from ptxgen.ops import tuning
from ptxgen.ops.product import operands
from ptxgen.tuning import Times, search

TARGETS = "sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a"
KINDS = [*SCHEMES, "bf16", "f16"]


def check(device, a, b, x_shape, w_shape):
    x, w = operand(a, *x_shape, device=device), operand(b, *w_shape, seed=1, device=device)
    assert_is_product(ops.matmul(x, w, out_dtype="f32", device=device), x, w)


@pytest.mark.parametrize(("kind", "target"), [(kind, TARGETS[i % 5]) for i, kind in enumerate(KINDS)])
@pytest.mark.sweep(2)
def test_every_preset_matches_a_float64_product(kind, target):
    check(Simulator(target, sanitize="strict"), kind, kind, (9, 160), (70, 160))


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_preset_matches_on_every_target_by_itself_and_by_floats(kind, target):
    device = Simulator(target, sanitize="strict")
    check(device, kind, kind, (130, 352), (131, 352))
    check(device, "f16" if kind == "f16" else "bf16", kind, (3, 1088), (200, 1088))
    check(device, kind, "bf16" if kind == "bf16" else "f16", (20, 96), (40, 96))


@pytest.mark.parametrize(("m", "n", "depth"), [(1, 1, 16), (17, 127, 48), (130, 258, 448)])
def test_ragged_shapes_match_a_float64_product(device, m, n, depth):
    check(device, "nvfp4", "nvfp4", (m, depth), (n, depth))


@pytest.mark.parametrize(
    ("a", "b", "depth"),
    [
        ("bf16", "bf16", 37),
        ("nvfp4", "mxfp8", 64),
        ("e4m3,granularity=128,layout=tma", "fp8_block", 300),
        ("mxfp4,layout=plain,packed_scales=true", "mxfp6", 128),
        ("f16", "mxfp4", 64),
        ("q8s,granularity=16,scale=ue4m3,layout=interleaved", "int8", 64),
    ],
)
def test_unlike_operands_and_odd_depths_lose_nothing(device, a, b, depth):
    check(device, a, b, (5, depth), (40, depth))


def test_with_many_rows_the_weights_are_widened_once(monkeypatch, runners):
    monkeypatch.setattr(operands, "MANY_ROWS", 41)
    check(Simulator("sm_80", sanitize="strict"), "bf16", "nvfp4", (41, 80), (23, 80))
    assert "gemm_bf16" in [runner.function.name for runner in runners]


def test_integer_sums_do_not_overflow():
    q = ops.quantize(np.ones((1, 2**17 + 2**13), np.float32), "int8")
    assert ops.matmul(q, q)[0, 0] == pytest.approx(2**17 + 2**13, rel=1e-4)


@pytest.mark.parametrize("m", [1, 130])
def test_a_real_layer_matches_a_float64_product(device, smollm2, m):
    weights, embeddings = smollm2("model.layers.0.mlp.gate_proj.weight"), smollm2("model.embed_tokens.weight")
    assert weights.shape == (1536, 576)
    qx, qw = (ops.quantize(values, "nvfp4", device=device) for values in (embeddings[1000 : 1000 + m], weights))
    assert_is_product(ops.matmul(qx, qw, out_dtype="float32"), qx, qw)


@pytest.mark.parametrize(("dtype", "n"), [("bf16", 36), ("f16", 131)])
def test_a_16_bit_result_is_the_f32_one_rounded(device, dtype, n):
    x, w = ops.quantize(operand(dtype, 17, 64), "nvfp4", device=device), operand("nvfp4", n, 64, device=device)
    expected = ops.matmul(x, w, out_dtype="f32").astype(DTYPES[dtype])
    np.testing.assert_array_equal(ops.matmul(x, w), expected, strict=True)


@pytest.mark.parametrize(
    ("kind", "x", "w"),
    [
        ("nvfp4", (2, 3, 64), (5, 64)),
        ("nvfp4", (64,), (5, 64)),
        ("nvfp4", (0, 64), (5, 64)),
        ("nvfp4", (3, 64), (0, 64)),
        ("nvfp4", (3, 0), (5, 0)),
        ("bf16", (40, 0), (5, 0)),
        ("nvfp4", (2, 128, 64), (2, 128, 64)),
        ("nvfp4", (3, 5, 64), (3, 7, 64)),
        ("fp8_token", (2, 2, 33, 32), (2, 2, 9, 32)),
    ],
)
def test_batched_flat_and_empty_operands_follow_numpy(sim, kind, x, w):
    check(sim, kind, kind, x, w)


@pytest.mark.parametrize(
    ("activation", "m", "n", "extra"),
    [("relu", 3, 21, "f16"), ("silu", 70, 72, "bf16"), ("gelu", 17, 36, "f32"), ("gelu_tanh", 1, 64, "bf16")],
)
def test_the_epilogue_scales_adds_activates_and_adds(device, activation, m, n, extra):
    x, w, bias, residual = operand("bf16", m, 64), operand("bf16", n, 64), operand(extra, n), operand(extra, m, n)
    y = ops.matmul(
        x, w, bias=bias, activation=activation, residual=residual, alpha=0.01, out_dtype="f32", device=device
    )
    sums, bound = (0.01 * each for each in product_and_bound(x, w))
    before, after = sums + bias.astype(float), residual.astype(float)
    slack = 1.2 * bound + 2.0**-21 * (np.abs(before) + np.abs(after))
    assert (np.abs(y - (ACTIVATIONS[activation](before) + after)) <= slack).all()


@pytest.mark.parametrize(
    ("scheme", "global_scale", "m", "launches"),
    [
        ("nvfp4", 0.25, 130, 1),
        ("nvfp4", 0.25, 2, 1),
        ("mxfp8", None, 40, 1),
        ("q4s,granularity=32,scale=f16", None, 9, 1),
        ("nvfp4", None, 9, 3),
        ("fp8_token", None, 9, 2),
    ],
)
def test_a_quantised_result_is_the_f32_one_quantised(monkeypatch, scheme, global_scale, m, launches):
    device, names = Simulator(sanitize="strict"), []
    x, w = operand("mxfp8", m, 64, device=device), operand("mxfp8", 96, 64, device=device)
    expected = ops.quantize(ops.matmul(x, w, activation="silu"), scheme, global_scale=global_scale)
    execute = device._backend._execute
    monkeypatch.setattr(device._backend, "_execute", lambda code, *rest: names.append(code) or execute(code, *rest))
    q = ops.matmul(x, w, activation="silu", out_scheme=scheme, global_scale=global_scale)
    assert len(names) == launches
    for part in ("data", "stored_scales", "global_scale"):
        assert np.asarray(getattr(q, part)).tobytes() == np.asarray(getattr(expected, part)).tobytes()


@pytest.mark.parametrize(("kind", "m"), [("bf16", 1), ("nvfp4", 70)])
def test_a_feed_forward_layer_gates_and_then_projects_down(device, kind, m):
    x, residual = (operand(kind, m, 64, device=device)), operand("bf16", m, 48)
    gate, up, down = (
        operand("nvfp4", *shape, seed=seed, device=device) for seed, shape in enumerate([(96, 64)] * 2 + [(48, 96)])
    )
    hidden = ACTIVATIONS["silu"](product_and_bound(x, gate)[0]) * product_and_bound(x, up)[0]
    y = ops.ffn(x, gate, up, down, residual=residual, out_dtype="f32", device=device)
    expected, slack = (
        hidden @ exact_values(down).T + residual.astype(float),
        2.0**-8 * np.abs(hidden) @ np.abs(exact_values(down)).T,
    )
    assert (np.abs(y - expected) <= slack + 2.0**-20 * np.abs(expected)).all()


def test_the_middle_of_a_feed_forward_layer_can_be_quantised(sim):
    x, gate, up, down = (operand("mxfp8", 32, 32, seed=seed, device=sim) for seed in range(4))
    hidden = ops.matmul(x, gate, activation="relu") * ops.matmul(x, up)
    assert_is_product(
        ops.ffn(x, gate, up, down, activation="relu", hidden_scheme="mxfp8"), ops.quantize(hidden, "mxfp8"), down
    )
    with pytest.raises(InputError, match="must be of one type, or in one scheme"):
        ops.ffn(x, gate, operand("mxfp4", 32, 32), down)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"up": None}, "up must be an array"), ({"down": None}, "down must be"), ({"hidden_scale": 1.0}, "hidden_scheme")],
)
def test_a_feed_forward_layer_names_its_own_arguments(wrong, message):
    with pytest.raises(InputError, match=message):
        ops.ffn(**dict.fromkeys(["x", "gate", "up", "down"], operand("bf16", 8, 8)) | wrong)


def test_operands_move_to_the_device_that_is_asked_for():
    qx, qw = operand("nvfp4", 3, 64, device="sim:sm_100a"), operand("nvfp4", 4, 64, device="sim:sm_103f")
    assert_is_product(ops.matmul(qx, qw, device="sim:sm_121a"), qx, qw)


def test_a_kept_tensor_map_serves_new_contents_and_keeps_no_memory(gpu, runners):
    for seed in range(2):
        x, w = operand("bf16", 40, 64, seed=seed), operand("bf16", 8, 64, seed=seed)
        assert_is_product(ops.matmul(gpu.array(x), gpu.array(w), out_dtype="f32").numpy(), x, w)
    assert {each._owners for each in runners[-1]._maps.values()} == {None}


def test_tuning_keeps_the_fastest_for_later_programs(gpu, monkeypatch, tmp_path, runners):
    def timed(gpu, work, runs):
        work()
        return Times(next(times), 0, 0)

    def chosen(**options):
        tuning.choice_for.cache_clear()
        assert_is_product(ops.matmul(x, w, out_dtype="f32", device=gpu, **options), x, w)
        return runners[-1].launch

    x, w, times = operand("bf16", 3, 64), operand("bf16", 300, 64), iter([5, 4, 6])
    monkeypatch.setenv("PTXGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(search, "time_on", timed)
    monkeypatch.setattr(tuning, "CANDIDATES", 2)
    modelled, tuned = chosen(), chosen(tune=True)
    assert modelled != tuned == chosen() == chosen(tune=True)
    assert next(times) == 6
    (record,) = (tmp_path / "tuned").iterdir()
    record.write_bytes(b"\xff damaged")
    assert chosen() == modelled


def test_a_tuned_choice_serves_the_same_problem_in_any_shape(gpu, monkeypatch, tmp_path, runners):
    x, w, times = operand("bf16", 6, 64), operand("bf16", 296, 64), iter([5, 4])
    monkeypatch.setenv("PTXGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(search, "time_on", lambda *_: Times(next(times), 0, 0))
    monkeypatch.setattr(tuning, "CANDIDATES", 2)
    chosen = []
    for shape, tune in [((2, 3, 64), False), ((6, 64), True), ((2, 3, 64), False), ((3, 2, 64), False)]:
        ops.matmul(x.reshape(shape), w, tune=tune, device=gpu)
        chosen.append(runners[-1].launch)
    modelled, *others = chosen
    assert others == [modelled.alternatives[0]] * 3


def test_tuning_times_real_launches(gpu, monkeypatch):
    monkeypatch.setattr(tuning, "RUNS", 1)
    monkeypatch.setattr(tuning, "CANDIDATES", 1)
    x, w = operand("bf16", 2, 32), operand("bf16", 8, 32)
    assert_is_product(ops.matmul(x, w, out_dtype="f32", tune=True, device=gpu), x, w)


@pytest.mark.parametrize(
    ("x", "w", "options", "message"),
    [
        (("nvfp4", 1, 64), ("nvfp4", 64, 128), {}, r"w must be \(N, 64\), not \(64, 128\)"),
        (("bf16", 2, 1, 8), ("bf16", 3, 4, 8), {}, r"w must be \(N, 8\) or \(2, N, 8\)"),
        (("nvfp4", 1, 64), ("f32", 1, 64), {}, "not nvfp4 by f32.\nConvert"),
        (("f16", 1, 64), ("bf16", 1, 64), {}, "not f16 by bf16"),
        (("bf16", 1, 8), ("e4m3,granularity=column", 4, 8), {}, "Restore it first"),
        (("bf16", 1, 8), ("bf16", 4, 8), {"out_dtype": "flaot32"}, "Did you mean 'float32'"),
        (("bf16", 1, 8), ("bf16", 4, 8), {"activation": "swish"}, "activation 'swish'"),
        (("bf16", 1, 8), ("bf16", 4, 8), {"bias": np.ones(5, "f4")}, r"bias must be \(4,\), not \(5,\)"),
        (("bf16", 1, 8), ("bf16", 4, 8), {"residual": np.ones((1, 4), "i4")}, "residual"),
        (("bf16", 1, 8), ("bf16", 4, 8), {"activation": ["relu"]}, "Unknown activation"),
        (("bf16", 1, 8), ("bf16", 4, 8), {"bias": True}, "bias must be an array or a quantised tensor, not a bool"),
        (("bf16", 1, 8), ("bf16", 4, 8), {"out_dtype": "nvfp4"}, "give out_scheme='nvfp4'"),
        (("bf16", 1, 8), ("bf16", 4, 8), {"device": "cpu"}, "on the CPU is 'sim'"),
        (("bf16", 1, 8), ("bf16", 4, 8), {"alpha": "2"}, "alpha is a number"),
        (("bf16", 1, 8), ("bf16", 4, 8), {"global_scale": 1.0}, "give out_scheme too"),
        (("bf16", 1, 8), ("bf16", 4, 8), {"out_scheme": "nvfp4"}, "a multiple of 16"),
        (("bf16", 1, 8), ("bf16", 32, 8), {"out_scheme": "mxfp8", "global_scale": 1.0}, "is for two levels"),
    ],
)
def test_bad_operands_are_refused_with_the_way_out(x, w, options, message):
    with pytest.raises(InputError, match=message):
        ops.matmul(operand(*x), operand(*w), **options)
