"""`x = x + 1` in a device loop is refused; what only looks like it is not."""

from types import SimpleNamespace

import pytest

from ptxgen import Ptr, Reg, f32, kernel, u32
from ptxgen.errors import BuildError


def build(body):
    @kernel
    def sample(k, p: Ptr[f32], x: Reg[f32], n: Reg[u32]):
        body(k, p, x, n)

    return sample.build("sm_80")


def pointer(k, p, x, n):
    with k.for_(n):
        k.st(p, x)
        p = p + 1


def item(k, p, x, n):
    sums = [x + 1, x + 2]
    with k.loop():
        sums[1] = sums[1] + x


def whole_list(k, p, x, n):
    sums = [x + 1, x + 2]
    with k.loop():
        sums = [total + x for total in sums]


def attribute(k, p, x, n):
    state = SimpleNamespace(total=x + 1)
    with k.loop():
        state.total = state.total * x


def variable_replaced_by_a_value(k, p, x, n):
    total = k.var(x)
    with k.for_(n):
        total = total + x
        k.st(p, total)


def deep_in_a_long_list(k, p, x, n):
    sums = [x + i for i in range(300)]
    with k.loop():
        sums[150] = sums[150] + x


def nested_lists(k, p, x, n):
    sums = {"rows": [[x + 1], [x + 2]]}
    with k.loop():
        sums["rows"][1] = [sums["rows"][1][0] + x]


def under_a_condition(k, p, x, n):
    with k.for_(n) as i, k.if_(i > 2):
        x = x * 2


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (pointer, "p"),
        (item, r"sums\[1\]"),
        (whole_list, r"sums\[0\]"),
        (attribute, r"state\.total"),
        (variable_replaced_by_a_value, "total"),
        (under_a_condition, "x"),
        (deep_in_a_long_list, r"sums\[150\]"),
        (nested_lists, r"sums\['rows'\]\[1\]\[0\]"),
    ],
)
def test_a_value_that_cannot_carry_round_the_loop_is_refused(body, name):
    with pytest.raises(BuildError, match=f"This loop reads {name} and then rebinds it"):
        build(body)


def temporary_reused(k, p, x, n):
    value = k.ld(p)
    with k.for_(n) as i:
        value = k.ld(p + i)
        k.st(p + i, value + x)


def alias_then_replaced(k, p, x, n):
    value = x
    with k.for_(n) as i:
        value = k.ld(p + i) + x
        k.st(p + i, value)


def two_loops_with_one_index(k, p, x, n):
    for _ in range(2):
        with k.for_(n) as i:
            place = p + i
            k.st(place, x)


def variables(k, p, x, n):
    sums, cursor = k.vars(f32, 2, 0.0), k.var(p)
    with k.for_(n):
        sums[0] += k.ld(cursor)
        cursor += 1
    k.st(p, sums[0])


@pytest.mark.parametrize("body", [temporary_reused, alias_then_replaced, two_loops_with_one_index, variables])
def test_a_name_may_be_reused(body):
    assert "st.global" in build(body).ptx


def test_one_of_several_variables_is_updated_but_never_replaced():
    def update(k, p, x, n):
        k.vars(f32, 4, 0.0)[2:][1] *= x

    def replace(k, p, x, n):
        k.vars(f32, 4, 0.0)[0] = x

    assert "mul.rn.f32 %f5, %f4, %f0;\n    mov.f32 %f4, %f5;" in build(update).ptx
    with pytest.raises(BuildError, match=r"assign with d\[i\].set"):
        build(replace)
