import numpy as np
import pytest
import torch
from support.samples import load

from ptxgen import Ptr, Simulator, TensorMap, b64, kernel, u8
from ptxgen.errors import InputError, TargetError


@pytest.fixture
def hopper(backend):
    if backend.target.sm < 90:
        pytest.skip("tensor maps need sm_90")
    return backend


def fetched(device, tensor_map, start, size):
    """Shared memory after one tensor copy."""

    @kernel(block=1)
    def fetch(k, out: Ptr[u8], tensor: TensorMap):
        stage, mbarrier = k.shared(u8, size, align=1024), k.shared(b64, 1)
        k.mbarrier_init(mbarrier, 1)
        k.fence_proxy("async")
        k.mbarrier_arrive_expect_tx(mbarrier, size)
        k.cp_async_bulk_tensor(stage, (tensor, start[::-1]), mbarrier)
        with k.loop():
            k.break_(when=k.mbarrier_try_wait_parity(mbarrier, 0))
        with k.for_(size) as i:
            k.st(out + i, k.ld(stage + i))

    function, results = load(device, fetch), []
    for _ in range(2):
        function.launch(out := device.empty(size, "u8"), tensor_map, grid=1)
        results.append(out.numpy())
    assert np.array_equal(*results)
    return results[0]


def test_a_box_is_fetched_with_zeros_past_the_edges(hopper):
    x = np.arange(3 * 10 * 12, dtype="f4").reshape(3, 10, 12)
    tensor_map = hopper.tensor_map(hopper.array(x), (2, 6, 8), steps=(1, 2, 1), l2_promotion=128)
    hopper.trim()
    expected = np.pad(x, 8)[8 + 1 :, 8 + 6 :: 2, 8 + 8 :][:2, :3, :8]
    assert np.array_equal(fetched(hopper, tensor_map, [1, 6, 8], expected.nbytes).view("f4"), expected.ravel())


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f64"])
def test_floats_can_be_filled_with_nan(hopper, dtype):
    x = hopper.zeros(8, dtype)
    values = fetched(hopper, hopper.tensor_map(x, 16, fill="nan"), [0], 2 * x.nbytes).view(x.dtype)
    assert np.isnan(values.astype("f8")).tolist() == [False] * 8 + [True] * 8


def test_a_swizzle_moves_the_chunks_of_each_row_by_its_number(hopper):
    x = np.arange(8 * 64, dtype="u2").reshape(8, 8, 8)
    tensor_map = hopper.tensor_map(hopper.array(x.reshape(8, 64)), (8, 64), swizzle=128)
    expected = [x[row, np.arange(8) ^ row] for row in range(8)]
    assert np.array_equal(fetched(hopper, tensor_map, [0, 0], 1024).view("u2"), np.ravel(expected))


def test_packed_fp4_is_counted_in_values(hopper):
    if hopper.target.sm < 100:
        pytest.skip("maps of fp4 need sm_100")
    x = np.arange(128, dtype="u1").reshape(2, 64)
    tensor_map = hopper.tensor_map(hopper.array(x.view(hopper.empty(0, "e2m1x2").dtype)), (2, 32))
    assert np.array_equal(fetched(hopper, tensor_map, [0, 32], 32), x[:, 16:32].ravel())


def test_a_strided_tensor_is_mapped_in_place(sim):
    x = torch.arange(256, dtype=torch.uint8).reshape(8, 32)[::2, 16:]
    assert fetched(sim, sim.tensor_map(x, (4, 16)), [0, 0], 64).tolist() == x.ravel().tolist()


@pytest.mark.parametrize(
    ("x", "box", "options", "message"),
    [
        (torch.zeros([4] * 6), [4] * 6, {}, "1 to 5 axes"),
        (torch.zeros(4, 4), 4, {}, "box has a number from 1 to 256 for each of 2 axes"),
        (torch.zeros(512), 512, {}, "from 1 to 256"),
        (torch.zeros(0), 4, {}, "each axis has 1 to"),
        (torch.zeros(4, 4).T, (4, 4), {}, "last axis must be contiguous"),
        (torch.zeros(4, 5), (4, 4), {}, r"multiples of 16 bytes.*\[20\]; pad the rows"),
        (torch.zeros(9)[1:], 4, {}, "aligned to 16 bytes"),
        (torch.zeros(8), 3, {}, "multiple of 16 bytes, not 12"),
        (torch.zeros(64), 64, {"swizzle": 128}, "wider than the swizzle"),
        (torch.zeros(8), 4, {"swizzle": 16}, "Choose from: 0, 32, 64, 128"),
        (torch.zeros(8), 4, {"steps": [2]}, "last axis takes no step"),
        (torch.zeros(8), 4, {"padded": True}, "is for e2m1x2"),
        (torch.zeros(8).int(), 4, {"fill": "nan"}, "needs floats"),
        (torch.zeros(32).byte().view(torch.float4_e2m1fn_x2), 64, {"padded": True}, "whole boxes of 128"),
    ],
)
def test_a_broken_rule_is_named(sim, x, box, options, message):
    with pytest.raises(InputError, match=message):
        sim.tensor_map(x, box, **options)


def test_a_map_belongs_to_its_device_and_needs_hopper(sim):
    with pytest.raises(InputError, match="map of another device"):
        fetched(sim, Simulator().tensor_map(np.zeros(16, "u1"), 16), [0], 16)
    with pytest.raises(InputError, match=r"pass device\.tensor_map"):
        fetched(sim, sim.zeros(128, "u8"), [0], 16)
    with pytest.raises(TargetError, match="needs sm_90"):
        Simulator("sm_89").tensor_map(np.zeros(16, "u1"), 16)
