"""The bits of the sums inside mma, wmma and wgmma."""

import numpy as np
import pytest
from support import tensor_cores as cores
from support.paths import outside
from support.tensor_cores import DEPTHS, exponent, inner_products, mma, modelled_step, wgmma, wmma

import ptxgen
from ptxgen import Simulator
from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CARDS = {"A100": "sm_80", "Ada": "sm_89", "H100": "sm_90a", "B200": "sm_100a"}
RECORDED = [(card, name, run) for card in CARDS for name in ("f16", "bf16", "tf32") for run in (mma, wmma)]
RECORDED += [("H100", name, wgmma) for name in DEPTHS]
RECORDED += [(card, name, mma) for card in ("Ada", "B200") for name in ("e4m3", "e5m2")]


def bits(values, name="f32"):
    values = np.asarray(values).astype(as_dtype(name))
    codes = values.view(f"u{values.itemsize}")
    return np.where(np.isnan(values), np.iinfo(codes.dtype).max >> 1, codes).tolist()


@pytest.mark.parametrize(("card", "name", "run"), RECORDED)
def test_every_sum_that_a_card_returned_is_reproduced(card, name, run):
    recorded = np.load(outside("tensor_core_sums.npz"))
    a, b, c, d = (recorded[f"{card}/{name}/{part}"] for part in "abcd")
    assert inner_products(run, Simulator(CARDS[card]), a, b, c, name).view("u4").tolist() == bits(d.ravel())


def drawn(random, name, *shape):
    """Four matrices that a type holds: ordinary values, widely spread ones, tiny ones among zeros, and any bits."""
    dtype = as_dtype(name.replace("tf32", "f32"))
    plain = random.normal(size=(3, *shape))
    plain[1] *= 2.0 ** random.integers(-7, 6, shape)
    plain[2] *= random.choice([0, 2.0 ** cores.LEAST[name], 2.0 ** (cores.LEAST[name] // 2 - 4)], shape)
    wild = random.integers(0, 256, (1, *shape[:-1], shape[-1] * dtype.itemsize), np.uint8).view(dtype)
    values = np.concatenate([plain.astype(dtype), np.where(random.random(shape) < 0.1, wild, plain[:1].astype(dtype))])
    values[3, 0, 0], values[3, 1, 1] = np.inf, -np.inf
    return (values.view("u4") >> 13 << 13).view("f4").astype(float) if name == "tf32" else values.astype(float)


def products(a, b, name):
    return [(x * y, exponent(x, name) + exponent(y, name)) for x, y in zip(a, b, strict=True) if x * y != 0]


def assert_each(d, model, sums):
    places = list(np.ndindex(len(d), 8, 8))
    got = np.array([d[place] for place in places])
    assert got.view(f"u{got.itemsize}").tolist() == bits([model(*place) for place in places], sums)


def one_by_one(run, device, stacks, *names):
    """One wild value takes a whole launch off the quick path, so each matrix has its own."""
    return np.concatenate([run(device, *(x[None] for x in each), *names) for each in zip(*stacks, strict=True)])


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("target", "run", "name", "sums", "width", "kept", "floor"),
    [
        ("sm_80", mma, "bf16", "f32", 8, 24, -132),
        ("sm_80", mma, "tf32", "f32", 4, 24, -132),
        ("sm_86", mma, "f16", "f16", 8, 24, -20),
        ("sm_89", mma, "e4m3", "f32", 16, 13, -132),
        ("sm_89", mma, "e5m2", "f16", 16, 13, -132),
        ("sm_90a", mma, "tf32", "f32", 8, 25, -133),
        ("sm_90a", wmma, "tf32", "f32", 4, 25, -133),
        ("sm_90a", wmma, "f16", "f16", 16, 25, -21),
        ("sm_90a", wgmma, "e4m3", "f32", 32, 13, -133),
        ("sm_90a", wgmma, "bf16", "f32", 16, 25, -133),
        ("sm_120a", mma, "e5m2", "f32", 32, 25, -133),
        ("sm_120a", mma, "f16", "f32", 16, 25, -133),
    ],
)
def test_subnormals_and_special_values_follow_the_published_model(target, run, name, sums, width, kept, floor):
    random, (m, n) = np.random.default_rng(0), {mma: (16, 8), wmma: (16, 16), wgmma: (64, 8)}[run]
    a, b, c = drawn(random, name, m, DEPTHS[name]), drawn(random, name, n, DEPTHS[name]), drawn(random, sums, m, n)

    def model(i, row, column):
        total = c[i, row, column]
        for k in range(0, DEPTHS[name], width):
            terms = products(a[i, row, k : k + width], b[i, column, k : k + width], name)
            total = modelled_step(terms, total, sums, kept, floor)
        return total

    assert_each(one_by_one(run, Simulator(target), (a, b, c), name, sums), model, sums)


@pytest.mark.parametrize(
    ("name", "scale_name", "count"), [("e2m1", "ue4m3", 4), ("e2m1", "ue8m0", 2), ("e4m3", "ue8m0", 1)]
)
def test_block_scaled_sums_follow_the_published_model(name, scale_name, count):
    random, depth = np.random.default_rng(1), 32 if count == 1 else 64
    a, b = ((random.normal(size=(5, rows, depth)) * 2).astype(as_dtype(name)).astype(float) for rows in (16, 8))
    a[2:, ::2, :16] = 0
    spreads = np.array([1, 2, 8, 8, 8] if scale_name == "ue4m3" else [1, 2, 12, 30, 70])[:, None, None]
    x, y = (2.0 ** np.rint(random.uniform(-1, 1, (5, rows, count)) * spreads) for rows in (16, 8))
    if scale_name == "ue4m3":
        x, y = ((s * random.uniform(1, 1.7, s.shape)).astype(as_dtype("e4m3")).astype(float) for s in (x, y))
    c = random.normal(size=(5, 16, 8)) * 2.0 ** random.integers(-20, 20, (5, 16, 8))
    c[0] = np.rint(c[0] * 4) / 4  # As in a GEMM, where nothing is lost to alignment.
    c = c.astype("f4").astype(float)

    def model(i, row, column):
        terms = []
        for k in range(0, depth, unit := 1 if count == 1 else 16):
            left, right = x[i, row, k * count // depth], y[i, column, k * count // depth]
            power = exponent(left, scale_name) + exponent(right, scale_name)
            if (each := a[i, row, k : k + unit] * b[i, column, k : k + unit]).any():
                power += products(a[i, row, k : k + 1], b[i, column, k : k + 1], name)[0][1] if unit == 1 else 0
                terms.append((each.sum() * left * right, power))
        return modelled_step(terms, c[i, row, column], "f32", 25 if count == 1 else 35, -133)

    assert_each(one_by_one(cores.scaled_mma, Simulator("sm_120a"), (a, b, c, x, y), name, scale_name), model, "f32")


def test_the_chip_decides_the_sums_and_the_fast_setting_rounds_once(monkeypatch):
    """1 + 15 * 2^-25: Hopper keeps each small product, Ampere drops them all, and one rounding gives 4 ulps."""
    a, b = np.full((8, 16), 2.0**-12), np.full((8, 16), 2.0**-13)
    a[:, 0] = b[:, 0] = 1

    def ulps(device):
        return (inner_products(mma, device, a, b, np.zeros(8), "bf16")[0] - 1) * 2**23

    assert [ulps(Simulator("sm_80")), ulps(Simulator("sm_90a")), ulps(Simulator("sm_80", sums="fast"))] == [0, 3, 4]
    monkeypatch.setenv("PTXGEN_SUMS", "fast")
    assert ulps(ptxgen.get_device("sim:sm_80")) == 4
    monkeypatch.delenv("PTXGEN_SUMS")
    assert ulps(ptxgen.get_device("sim:sm_80")) == 0


def test_an_unknown_setting_is_refused(monkeypatch):
    with pytest.raises(InputError, match='sums takes "exact" or "fast", not True'):
        Simulator(sums=True)
    monkeypatch.setenv("PTXGEN_SUMS", "quick")
    with pytest.raises(InputError, match="PTXGEN_SUMS must be exact or fast, not 'quick'"):
        ptxgen.get_device("sim")
