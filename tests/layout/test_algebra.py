"""Each law holds at every coordinate of seeded layouts, and CUTLASS's pycute gives the same functions."""

import numpy as np
import pycute
import pytest
from support.running import apply

from ptxgen import layout as algebra
from ptxgen import u32
from ptxgen.errors import InputError
from ptxgen.layout import Layout, Swizzle

SEEDS = range(150)


def offsets(layout):
    return np.array([layout(i) for i in range(layout.size)])


def any_layout(random):
    """Its strides may repeat, overlap or be zero."""
    (a, b, c), (p, q, r) = random.choice([1, 2, 3, 4, 6], 3).tolist(), random.choice([0, 1, 2, 4, 6, 8, 12], 3).tolist()
    return [Layout(a, p), Layout((a, b), (p, q)), Layout(((a, b), c), ((p, q), r))][random.integers(3)]


def injective(random, gaps=(1, 1, 2)):
    shape, strides, span = random.choice([1, 2, 2, 3, 4], 3).tolist(), [0] * 3, 1
    for axis in random.permutation(3):
        strides[axis] = span * int(random.choice(gaps))
        span = strides[axis] * shape[axis]
    return Layout((shape[0], tuple(shape[1:])), (strides[0], tuple(strides[1:])))


def assert_as_pycute(name, ours, *arguments):
    def theirs(x):
        return (
            pycute.Layout(x.shape, x.stride)
            if isinstance(x, Layout)
            else tuple(map(theirs, x))
            if isinstance(x, tuple)
            else x
        )

    expected = getattr(pycute, name)(*map(theirs, arguments))
    assert offsets(ours).tolist() == [expected(i) for i in range(expected.size())]


def randoms():
    return map(np.random.default_rng, SEEDS)


def test_coalescing_keeps_the_function_and_leaves_nothing_to_merge():
    for layout in map(any_layout, randoms()):
        flat, theirs = algebra.coalesce(layout), pycute.coalesce(pycute.Layout(layout.shape, layout.stride))
        assert offsets(flat).tolist() == offsets(layout).tolist()
        assert (flat.shape, flat.stride) == (theirs.shape, theirs.stride)


def test_a_composition_is_one_function_after_the_other_or_is_refused():
    composed = 0
    for random in randoms():
        outer, inner = any_layout(random), any_layout(random)
        try:
            result = algebra.composition(outer, inner)
        except InputError:
            continue
        if inner.cosize <= outer.size:
            composed += 1
            assert offsets(result).tolist() == [outer(int(i)) for i in offsets(inner)]
            assert [mode.size for mode in result.modes] == [mode.size for mode in inner.modes] or inner.rank == 1
    assert composed > 20


def test_a_layout_and_its_complement_cover_each_offset_once():
    for random in randoms():
        layout, size = injective(random), int(random.integers(1, 200))
        both = Layout.of(layout, rest := algebra.complement(layout, size))
        assert sorted(offsets(both)) == list(range(both.size))
        assert both.size >= size
        assert (np.diff(offsets(rest)) > 0).all()


def test_the_inverses_undo_it():
    for layout in map(injective, randoms()):
        right, left = algebra.right_inverse(layout), algebra.left_inverse(layout)
        assert [layout(int(i)) for i in offsets(right)] == list(range(right.size))
        assert right.size not in offsets(layout)
        assert [left(int(offset)) for offset in offsets(layout)] == list(range(layout.size))
        assert_as_pycute("right_inverse", right, layout)


@pytest.mark.parametrize("name", ["logical_divide", "zipped_divide"])
def test_a_division_regroups_the_same_offsets(name):
    for random in randoms():
        layout = Layout((8, (4, 6)), (int(random.choice([1, 200])), (8, 1000)))
        tiler = Layout(2, int(random.choice([1, 2, 4]))), Layout(int(random.choice([2, 4, 8, 12])))
        result = getattr(algebra, name)(layout, tiler)
        assert sorted(offsets(result)) == sorted(offsets(layout))
        assert_as_pycute(name, result, layout, tiler)
        tile = result[0] if name == "zipped_divide" else Layout.of(result[0][0], result[1][0])
        assert offsets(tile).tolist() == offsets(algebra.composition(layout, tiler)).tolist()


def test_a_product_is_copies_of_the_block_that_do_not_overlap():
    for random in randoms():
        block, copies = injective(random, gaps=[1]), injective(random)
        result = algebra.logical_product(block, copies)
        assert (result[0], result[1].size) == (block, copies.size)
        assert len(set(offsets(result))) == result.size
        assert_as_pycute("logical_product", result, block, copies)
    block, tiler = Layout((2, 3), (1, 4)), (Layout(3), Layout(8))
    assert_as_pycute("zipped_product", algebra.zipped_product(block, tiler), block, tiler)


def test_blocked_and_raked_products_are_kronecker_sums():
    block, copies = Layout((2, 5), (5, 1)), Layout((3, 4))
    table = {x: x(*np.indices((x[0].size, x[1].size))) for x in (block, copies)}
    blocked = np.tile(table[block], (3, 4)) + 10 * np.kron(table[copies], np.ones((2, 5), int))
    raked = np.kron(table[block], np.ones((3, 4), int)) + 10 * np.tile(table[copies], (2, 5))
    np.testing.assert_array_equal(algebra.blocked_product(block, copies)(*np.indices((6, 20))), blocked)
    np.testing.assert_array_equal(algebra.raked_product(block, copies)(*np.indices((6, 20))), raked)


def test_a_slice_and_its_offset_add_up_to_the_whole():
    for layout in map(injective, randoms()):
        fixed = layout[1][0].size - 1
        rest, start = layout.slice(None, (fixed, None))
        assert all(rest(i, j) + start == layout(i, (fixed, j)) for i, j in np.ndindex(rest[0].size, rest[1].size))


def test_a_swizzle_is_cutes():
    swizzled, theirs = algebra.composition(Swizzle(3, 3, 3), Layout((16, 64), (64, 1))), pycute.Swizzle(3, 3, 3)
    assert [swizzled(r, c) for r, c in np.ndindex(16, 64)] == [theirs(i) for i in range(1024)]


def test_extents_known_at_run_time_divide_as_constants_do(device):
    def tiled(rows, columns, index):
        return algebra.zipped_divide(Layout((rows, columns), (columns, 1)), (4, 2))(index)

    cases = np.array([(rows, columns, i) for rows, columns in [(8, 6), (7, 5), (12, 2)] for i in range(rows * columns)])
    found = apply(device, lambda k, *registers: tiled(*registers), u32, *((u32, column) for column in cases.T))
    assert found.tolist() == [tiled(*case) for case in cases.tolist()]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: algebra.composition(Layout((4, 3), (1, 10)), Layout(4, 3)), "do not divide"),
        (lambda: algebra.composition(Layout((2, 3), (1, 10)), Layout((2, 2), (1, 1))), "carries"),
        (lambda: algebra.complement(Layout((2, 2), (1, 3))), "no complement"),
        (lambda: algebra.left_inverse(Layout((2, 2), (1, 1))), "no left inverse"),
        (lambda: algebra.logical_divide(Layout(8), (2, 2)), "too few for a tiler"),
    ],
)
def test_what_has_no_answer_is_refused(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()
