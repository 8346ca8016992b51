import numpy as np
import pytest
from support.running import apply

from ptxgen import u32
from ptxgen.errors import InputError
from ptxgen.layout.layout import Layout
from ptxgen.layout.swizzle import Swizzle


def random_bijection(seed):
    """A nested layout, and its offsets by a transpose of NumPy's."""
    random = np.random.default_rng(seed)
    shape, order = random.integers(1, 5, 4), random.permutation(4)
    offsets = np.arange(shape.prod()).reshape(shape[order]).transpose(np.argsort(order))
    (a, b, c, d), (p, q, r, s) = offsets.shape, (stride // offsets.itemsize for stride in offsets.strides)
    return Layout((((a, b), c), d), (((p, q), r), s)), offsets.reshape(-1, d, order="F")


@pytest.mark.parametrize("seed", range(25))
def test_a_layout_maps_as_numpys_strides_do_and_its_inverse_undoes_it(seed):
    layout, offsets = random_bijection(seed)
    rows, columns = np.indices(offsets.shape)
    np.testing.assert_array_equal(layout(rows, columns), offsets)
    np.testing.assert_array_equal(layout(np.arange(layout.size)), offsets.ravel("F"))
    for found, expected in zip(layout.coordinate(offsets), (rows, columns), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_registers_map_as_numbers_do(device):
    layout, swizzle, index = Layout((4, (3, 8)), (16, (0, 64))), Swizzle(2, 4, 3), np.arange(96)
    assert apply(device, lambda k, i: swizzle(layout(i)), u32, (u32, index)).tolist() == swizzle(layout(index)).tolist()


def test_a_swizzle_spreads_a_column_over_the_banks_and_is_its_own_inverse():
    swizzle, offsets = Swizzle(3, 4, 3), np.arange(4096)
    assert [swizzle(128 * row) % 128 for row in range(8)] == list(range(0, 128, 16))
    np.testing.assert_array_equal(swizzle(swizzle(offsets)), offsets)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Layout((2, 2), 1), "a stride for each"),
        (lambda: Layout((2, 0), (1, 2)), "positive extents"),
        (lambda: Layout((2, 2), (1, 2))(0, 0, 0), "has 2 modes"),
        (lambda: Layout((2, 2), (1, 4)).coordinate(0), "no inverse"),
        (lambda: Swizzle(3, 4, 2), "a shift of at least"),
    ],
)
def test_a_malformed_layout_is_refused(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()
