import numpy as np
import pytest
from support.running import apply

from ptxgen import Ptr, Reg, f32, kernel, s32, s64, u32, u64
from ptxgen.toolchain.ptxas import assemble


def test_threads_take_their_own_branches_and_leave_loops_at_their_own_time(device):
    def collatz(k, start):
        n, steps = k.var(start), k.var(u32, 0)
        with k.loop():
            k.break_(when=n == 1)
            with k.if_(n % 2 == 0):
                n //= 2
            k.comment("A comment may stand between the two")
            with k.else_():
                n.set(3 * n + 1)
            steps += 1
        return steps

    assert apply(device, collatz, u32, (u32, [1, 6, 27, 97])).tolist() == [0, 8, 111, 118]


def test_else_belongs_to_the_outer_if_when_an_inner_one_ends_the_block(device):
    def classify(k, x):
        result = k.var(u32, 0)
        with k.if_(x < 10), k.if_(x < 5):
            result.set(1)
        with k.else_():
            result.set(2)
        return result

    assert apply(device, classify, u32, (u32, [1, 7, 20])).tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("type_", "step", "bounds"),
    [
        (u32, 1, [(0, 0), (0, 5), (7, 3)]),
        (u32, 7, [(2**32 - 20, 2**32 - 1), (0, 14), (0, 15)]),
        (u32, -3, [(10, 0), (0, 10), (9, 0)]),
        (s32, -1, [(3, -1), (-(2**31) + 2, -(2**31))]),
        (s32, 2**30, [(-(2**31), 2**31 - 1)]),
        (u64, 2**33, [(0, 2**35)]),
    ],
)
def test_a_loop_visits_what_range_does(device, type_, step, bounds):
    def digest(k, start, stop):
        total = k.var(u32, 0)
        with k.for_(start, stop, step) as i:
            total.set(total * 31 + k.cvt(u32, i) + 1)
        return total

    def expected(start, stop):
        total = 0
        for i in range(start, stop, step):
            total = (total * 31 + i + 1) % 2**32
        return total

    starts, stops = zip(*bounds, strict=True)
    assert apply(device, digest, u32, (type_, starts), (type_, stops)).tolist() == [expected(*b) for b in bounds]


def test_break_leaves_the_inner_loop_alone(device):
    def count(k, limit):
        total = k.var(u32, 0)
        with k.for_(3), k.for_(10) as j:
            k.break_(when=j == limit)
            total += 1
        return total

    assert apply(device, count, u32, (u32, [0, 4, 99])).tolist() == [0, 12, 30]


@pytest.mark.parametrize(
    "derive", [lambda v: v + 0, lambda v: v * 1, lambda v: v >> 0, lambda v: v // 1, abs, lambda v: v.view(u32)]
)
def test_a_value_made_from_a_variable_does_not_follow_it(device, derive):
    def snapshot(k, x):
        variable = k.var(x)
        before = derive(variable)
        variable += 1
        return before

    assert apply(device, snapshot, u32, (u32, [5])) == 5


@kernel(block=1)
def pointers(k, out: Ptr[f32], x: Ptr[f32], back: Reg[s32], far: Reg[s64]):
    cursor = k.var(x + 2)
    fixed = cursor + 1
    cursor += 4
    cursor -= k.mov(u32, 1)
    tile = k.shared(f32, 4)
    k.st(tile + 3 + back, k.ld(x + 7))
    distant = x + far  # 8 GiB below x.
    places = [fixed, cursor, back + (x + 4), x + 2 - back, distant + (2**31 + 1), tile + 1]
    for i, place in enumerate(places):
        k.st(out + i, k.ld(place))


def test_pointers_move_by_elements_in_either_direction_and_past_4_gib(device):
    program, out = pointers.build(device.target), device.empty(6, "f32")
    device.load(program).launch(out, device.array(np.arange(8, dtype="f4")), -2, -(2**31), grid=1)
    assert out.numpy().tolist() == [3, 5, 2, 4, 1, 7]
    assert assemble(program).usage["pointers"].registers > 0
