import numpy as np
import pytest
from support.recipes import codes_of

from ptxgen import Simulator, formats, ops
from ptxgen.formats.schemes import VALUES

ROWS = 4096


def rounded(value, row, seed=1, device=None):
    """Each row is `row`, on a scale of 1."""
    x = np.tile(np.float32(row), (ROWS, 1))
    return codes_of(ops.quantize(x, value, absmax=VALUES[value].top, seed=seed, device=device))


@pytest.mark.parametrize("value", VALUES)
def test_a_value_goes_to_its_two_neighbours_without_bias(device, value):
    kind, random = VALUES[value], np.random.default_rng(0)
    grid = np.arange(kind.lowest, kind.highest + 1)
    if not kind.is_integer:
        grid = np.arange(1 << kind.element.bits, dtype="u1").view(formats.to_numpy(kind.element)).astype(float)
        grid = np.unique(grid[np.isfinite(grid)])
    places = np.append(random.integers(0, len(grid) - 1, 60), [0, len(grid) // 2 - 1, len(grid) // 2, len(grid) - 2])
    low, high, odds = grid[places], grid[places + 1], np.append([0, 0.01, 0.99, 1], random.random(60))
    codes = rounded(value, low + odds * (high - low), device=device)
    assert ((codes == low) | (codes == high)).all()
    errors, spreads = (codes == high).mean(0) - odds, np.sqrt(odds * (1 - odds) / ROWS)
    assert (np.abs(errors) <= 4.5 * spreads).all()
    assert abs(errors.sum()) < 4 * np.linalg.norm(spreads)


def test_neighbours_and_seeds_are_independent():
    first, second = (rounded("q8s", [0.5] * 64, seed) - 0.5 for seed in (0, 1))
    pairs = [(first, second), *((first, np.roll(first, shift)) for shift in (1, 2, 3, 8, 64, 4096))]
    assert all(abs((a * b).mean()) < 4 * 0.25 / np.sqrt(a.size) for a, b in pairs)


def test_values_past_the_range_saturate():
    codes = rounded("e4m3", [1e4, -1e30, np.inf, 448] * 4)
    assert (codes == [448, -448, 448, 448] * 4).all()


def test_a_seed_gives_the_same_codes_on_every_target_and_in_every_layout():
    x = np.random.default_rng(0).normal(size=(130, 96)).astype(np.float32)
    ways = [("sm_80", "plain"), ("sm_100a", "tma"), ("sm_120a", "interleaved")]
    results = {
        ops.quantize(x, "nvfp4", layout=layout, seed=7, device=Simulator(t)).data.tobytes() for t, layout in ways
    }
    assert len(results) == 1
    assert results != {ops.quantize(x, "nvfp4").data.tobytes()}
