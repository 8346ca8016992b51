"""Choosing tokens, against torch and against exact probabilities."""

import numpy as np
import pytest
import torch
from support.llm import BF16, F16, F32, full, random

from ptxgen import Simulator, kernels, ops
from ptxgen.errors import InputError
from ptxgen.kernels.llm import launches
from ptxgen.ops.launching import run


@pytest.mark.parametrize(("dtype", "vocabulary"), [(F32, 1), (F16, 8195), (F32, 9004), (BF16, 151936)])
def test_argmax_is_torchs(device, dtype, vocabulary):
    logits = random(0, 3, vocabulary, dtype=dtype)
    logits[1], logits[2, -1] = -logits[1].abs() - 1, 9
    assert torch.equal(ops.argmax(logits, device=device), logits.argmax(-1).int())


def edge_cases():
    logits = torch.full((6, 9000), -1.0)
    logits[0, [8999, 8200, 77]] = 3e38
    logits[1, 500], logits[1, 8300] = -0.0, 0.0
    logits[2] = -torch.inf
    logits[3, [40, 8888]], logits[3, 3] = -torch.nan, torch.inf
    logits[4, [8193, 8194]] = torch.inf
    return logits, [77, 500, 0, 40, 8193, 0]


def test_ties_go_to_the_lowest_index_and_nan_is_the_largest(device):
    logits, expected = edge_cases()
    assert ops.argmax(logits, device=device).tolist() == logits.argmax(-1).tolist() == expected


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}])
def test_a_draw_from_one_token_is_the_argmax(device, options):
    logits, expected = edge_cases()
    assert ops.sample(logits, seed=1, **options, device=device).tolist() == expected


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0):
    ordered, order = logits.double().sort(descending=True, stable=True)
    shares = (ordered[: top_k or None] / temperature).softmax(0)
    shares = shares * (shares.cumsum(0) - shares < top_p)
    return torch.zeros(len(logits), dtype=torch.float64).scatter(0, order[: len(shares)], shares / shares.sum())


def assert_drawn_from(tokens, expected):
    """By a chi-squared test at the level of 0.1%, with the rare tokens as one class."""
    seen = torch.bincount(tokens.long(), minlength=len(expected)).double()
    assert not seen[expected == 0].any()
    common = (wanted := expected * len(tokens)) >= 5
    seen, wanted = (torch.cat([x[common], x[~common].sum()[None]]) for x in (seen, wanted))
    statistic, freedom = ((seen - wanted) ** 2 / wanted)[wanted > 0].sum(), (wanted > 0).sum() - 1
    assert torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-3


LOGITS = torch.tensor([0.5, 2.0, -torch.inf, 1.0, 1.0, -1.0, 1.0, 1.5])


@pytest.mark.parametrize(
    ("draws", "options"),
    [
        (192, {"temperature": 0.6, "top_k": 4, "top_p": 0.9}),
        *(full(3000, each) for each in [{}, {"temperature": 3.0}, {"top_k": 4}, {"top_p": 0.6}]),
    ],
)
def test_draws_follow_the_distribution(draws, options):
    tokens = ops.sample(LOGITS.repeat(draws, 1), seed=5, **options, device=Simulator())
    assert_drawn_from(tokens, probabilities(LOGITS, **options))
    with pytest.raises(AssertionError):
        assert_drawn_from(tokens, probabilities(LOGITS, **options | {"temperature": 0.25}))


def uniform(seed, row, step):
    """SplitMix64, as its authors give it."""

    def mixed(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    return mixed((mixed(seed) + ((row << 32) + step + 1) * 0x9E3779B97F4A7C15) % 2**64) / 2**64


@pytest.mark.parametrize(
    ("dtype", "vocabulary", "options"),
    [
        (BF16, 9001, {"temperature": 1.5, "top_k": 700, "top_p": 0.8}),
        (F32, 9000, {}),
        full(F32, 151936, {"temperature": 0.7, "top_k": 50, "top_p": 0.95}),
        full(BF16, 151936, {"top_p": 0.9}),
        full(F16, 50257, {"temperature": 1e-3, "top_k": 10**6}),
    ],
)
def test_a_draw_inverts_the_cumulative_distribution_at_its_random_number(device, dtype, vocabulary, options):
    logits, steps = random(0, 4, vocabulary, dtype=dtype, spread=2), [0, 1, 7, 2**31 - 1]
    tokens = ops.sample(logits, seed=2**62 + 3, step=steps, **options, device=device).tolist()
    for row, (own, step, token) in enumerate(zip(logits, steps, tokens, strict=True)):
        shares, slack = probabilities(own, **options), vocabulary * 2.0**-31
        before = shares[(own > own[token]) | ((own == own[token]) & (torch.arange(vocabulary) < token))].sum()
        assert shares[token] > 0
        assert before - slack <= uniform(2**62 + 3, row, step) <= before + shares[token] + slack


def test_the_kernel_takes_its_step_from_the_position_and_advances_it(device):
    logits, position, token = device.zeros(1000, "f32"), device.array(np.array([4], np.uint32)), device.empty(1, "u32")
    draw = device.load(kernels.sample.build(device.target, advance=True))
    for step in 4, 7:
        draw.launch(token, logits, position, 1000, 3, 11, 1.0, 0, 1.0)
        assert (token.numpy()[0], position.numpy()[0]) == (int(1000 * uniform(11, 0, step)), step + 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": -1}, "The seed must be"),
        ({"temperature": float("nan")}, "The temperature must be a number from 0"),
        ({"top_k": 1.5}, "top_k must be a whole number"),
        ({"top_p": 1.1}, "top_p must be a number from 0 to 1"),
        ({"logits": LOGITS.repeat(2, 1), "top_p": [0.5, 2]}, "top_p must be a number from 0 to 1"),
        ({"logits": LOGITS.repeat(2, 1), "top_k": [0.5, 2]}, "top_k must be a whole number"),
        ({"temperature": [1, 2]}, "temperature must be one number, or an array of"),
        ({"step": [1, 2]}, "step must be one number"),
        ({"logits": LOGITS[:0]}, "The vocabulary must be a whole number from 1"),
        ({"logits": LOGITS.double()}, "logits must be bfloat16, float16 or float32"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(InputError, match=message):
        ops.sample(**{"logits": LOGITS, "seed": 0} | options)


SETTINGS = {"seed": [3, 2**40, 3], "temperature": [0.7, 0.0, 9.0], "top_k": [40, 0, 0], "top_p": [0.9, 1.0, 0.5]}


@pytest.mark.parametrize("target", ["sm_90a", full("sm_80")])
def test_each_row_has_its_own_settings_and_draws_alike_alone_or_in_a_batch(target, runners):
    device, logits = Simulator(target, sanitize="strict"), random(0, 3, 8200, dtype=BF16, spread=2)
    tokens = ops.sample(logits, **SETTINGS, step=[4, 5, 6], device=device).tolist()
    assert [(runner.launch.kernel.name, runner.launch.grid) for runner in runners] == [
        ("argmax_split", (3, 9)),
        ("sample_rows", (3, 9)),
    ]
    for row, token in enumerate(tokens):
        own = {name: values[row] for name, values in SETTINGS.items()}
        whole = launches.sample_rows(1, 8200, "bf16")
        given = {"tokens": (alone := device.empty(1, "u32")), "logits": logits[row], "positions": np.uint32([4 + row])}
        run(device, whole, given | own)
        assert alone.numpy()[0] == token
    assert tokens[1] == logits[1].argmax()


def test_settings_for_each_row_compile_and_may_lie_on_the_device(sim):
    logits, arrays = random(0, 3, 40, dtype=F32), {name: torch.tensor(values) for name, values in SETTINGS.items()}
    arrays["top_k"] = arrays["top_k"].int()
    expected = ops.sample(logits, **SETTINGS).tolist()
    assert (
        torch.compile(lambda x: ops.sample(x, **arrays), fullgraph=True, backend="aot_eager")(logits).tolist()
        == expected
    )
    on_device = {name: sim.array(values) for name, values in arrays.items()}
    assert ops.sample(sim.array(logits), **on_device).numpy().tolist() == expected
    with pytest.raises(InputError, match="On the device, seed must be int64, not int32"):
        ops.sample(sim.array(logits), seed=on_device["top_k"])


def test_equal_logits_are_drawn_in_the_order_of_their_indices(device):
    tokens = ops.sample(torch.zeros(2, 8200), seed=11, step=4, top_k=[0, 100], top_p=[1, 0.5], device=device)
    assert tokens.tolist() == [int(8200 * uniform(11, 0, 4)), int(50 * uniform(11, 1, 4))]
