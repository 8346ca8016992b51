"""The quick way through an operation, which must do just what the operation's own code does."""

import numpy as np
import pytest
from support.llm import BF16, F32, random
from support.posing import PosingTorch

from ptxgen import get_device, ops
from ptxgen.errors import InputError
from ptxgen.ops import replays
from ptxgen.ops.call import Call


@pytest.fixture
def gpu(driver):
    """An H100, whose products take tensor maps."""
    driver.state.sm[0] = 90
    return get_device("cuda")


@pytest.fixture
def planned(monkeypatch):
    """One entry for each call that runs an operation's own code."""
    calls, start = [], Call.__init__
    monkeypatch.setattr(Call, "__init__", lambda *given, **named: calls.append(1) or start(*given, **named))
    return calls


CALLS = {
    "rmsnorm": lambda x, w: ops.rmsnorm(x, w["row"], residual=x),
    "swiglu": lambda x, w: ops.swiglu(x, out_dtype="f32"),
    "quantize": lambda x, w: ops.quantize(x, "nvfp4"),
    "matmul": lambda x, w: ops.matmul(x, w["matrix"], alpha=0.5),
    "weights from NumPy": lambda x, w: ops.matmul(x, w["quantised"]),
}


def buffers(result):
    return getattr(result, "_buffers", result if isinstance(result, tuple) else [result])


@pytest.mark.parametrize(
    ("name", "in_torch"),
    [(name, in_torch) for name in CALLS for in_torch in (False, True) if (name, in_torch) != ("swiglu", True)],
)
@pytest.mark.sweep(4)
def test_a_replay_gives_the_operations_own_result_for_new_arrays(gpu, monkeypatch, planned, name, in_torch):
    cuda = PosingTorch(gpu, monkeypatch)
    place, read = (cuda.tensor, cuda.read) if in_torch else (gpu.array, lambda array: array.numpy())
    w = {"row": place(random(1, 64, dtype=BF16)), "matrix": place(random(2, 8, 64, dtype=BF16))}
    w["quantised"] = ops.quantize(random(3, 8, 64, dtype=F32).numpy(), "nvfp4", device=gpu)
    first, x = (place(random(seed, 20, 64, dtype=BF16)) for seed in (4, 5))
    expected = CALLS[name](x, w)
    CALLS[name](first, w), CALLS[name](first, w)
    planned.clear()
    ours = CALLS[name](x, w)
    assert (planned, type(ours)) == ([], type(expected))
    for own, wanted in zip(buffers(ours), buffers(expected), strict=True):
        assert (own.shape, own.dtype, read(own).tobytes()) == (wanted.shape, wanted.dtype, read(wanted).tobytes())


def test_a_replay_writes_out_and_leaves_overlaps_and_closed_arrays_to_the_operation(gpu, planned):
    values, weight = random(0, 3, 64, dtype=BF16), gpu.array(random(1, 64, dtype=BF16))
    x, out = gpu.array(values[:2]), gpu.empty((2, 64), "bf16")
    assert all(ops.rmsnorm(x, weight, out=out) is out for _ in range(3))
    assert len(planned) == 2
    whole = gpu.array(values)
    ops.rmsnorm(whole.view("bf16", (2, 64)), weight, out=(shifted := whole.view("bf16", (2, 64), 128)))
    np.testing.assert_array_equal(shifted.numpy(), out.numpy())
    x.close()
    with pytest.raises(InputError, match="has been closed"):
        ops.rmsnorm(x, weight, out=out)


def test_a_result_that_comes_to_overlap_its_input_is_not_replayed(gpu, planned):
    whole, weight = gpu.zeros((8, 128), "bf16"), gpu.zeros(128, "bf16")
    for offset in 1024, 1024, 1024, 256:
        ops.rmsnorm(whole.view("bf16", (2, 128)), weight, out=whole.view("bf16", (2, 128), offset))
    assert len(planned) == 3


def test_other_options_other_streams_and_captures_are_told_apart(gpu):
    x, weight = gpu.array(np.ones((1, 64), "f2")), gpu.array(np.ones(64, "f2"))
    assert [ops.rmsnorm(x, weight, eps=eps).numpy()[0, 0] for eps in (3.0, 3.0, 3.0, 0.0)] == [0.5, 0.5, 0.5, 1]
    with gpu.stream() as side:
        gpu.copy(host := gpu.pinned((1, 64), "f2"), ops.rmsnorm(x, weight, eps=3.0))
        side.synchronize()
    with gpu.capture() as graph:
        out = ops.rmsnorm(gpu.empty((1, 64), "f2"), weight, eps=3.0)
    assert (host[0, 0], len(graph._kept.value) > 2, out.shape) == (0.5, True, (1, 64))


def test_a_call_that_copies_is_never_replayed(gpu, planned):
    replays.forget()
    q = ops.quantize(np.ones((2, 32), "f4"), "mxfp8", device=gpu)
    assert all(ops.dequantize(q).sum() == 64 for _ in range(3))
    assert len(planned) == 4


def test_a_result_that_torch_copies_over_its_input_is_never_replayed(gpu, monkeypatch):
    cuda, copies = PosingTorch(gpu, monkeypatch), []
    x, table = cuda.tensor(random(0, 1, 64, dtype=BF16)), cuda.tensor(random(1, 64, 64, dtype=BF16))
    monkeypatch.setattr(type(x), "copy_", lambda *_: copies.append(1))
    for _ in range(4):
        ops.matmul(x, table, out=x)
    assert len(copies) == 4
