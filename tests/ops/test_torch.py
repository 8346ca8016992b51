"""The operations as torch's own."""

import copy
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.products import varied
from torch.fx.experimental.proxy_tensor import make_fx

from ptxgen import get_device, ops
from ptxgen.errors import InputError

ops.register_with_torch()


def values(rows, dtype=torch.float32):
    return torch.from_numpy(varied(np.random.default_rng(rows), rows, 64)).to(dtype)


def layer(x, w):
    q = ops.quantize(x * 2, "nvfp4")
    return ops.matmul(q, w).relu(), ops.dequantize(q, out_dtype="bfloat16")


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_each_passes_torchs_own_checks():
    x = values(3, torch.bfloat16)
    q = torch.ops.ptxgen.quantize(x, "nvfp4")
    cases = {
        "quantize": (x, "nvfp4", 0.5),
        "dequantize": (q, "nvfp4", torch.float16),
        "matmul": (q, "nvfp4", q, "nvfp4", torch.float32),
    }
    for name, arguments in cases.items():
        # Its check of the schema multiplies the inputs, which fp8 cannot do.
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        outcome = torch.library.opcheck(getattr(torch.ops.ptxgen, name), arguments, test_utils=checks)
        assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_a_layer_compiles_as_one_graph_for_any_number_of_rows(compiler):
    torch._dynamo.reset()
    w, compiled = ops.quantize(values(5), "nvfp4"), torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    assert_equal(compiled(values(3), w), layer(values(3), w))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_equal(compiled(x := values(130), w), layer(x, w))


def test_an_epilogue_and_a_quantised_result_compile_too():
    def fused(x):
        q = ops.matmul(x, w, bias=bias, activation="gelu", alpha=0.5, out_scheme="mxfp8")
        return ops.dequantize(q)

    x, w, bias = values(3, torch.bfloat16), ops.quantize(values(32), "int4"), values(1)[0, :32]
    assert_equal(torch.compile(fused, fullgraph=True, backend="aot_eager")(x), fused(x))


def test_a_quantised_tensor_can_leave_a_compiled_function():
    q = torch.compile(lambda x: ops.quantize(x, "nvfp4"), fullgraph=True, backend="aot_eager")(values(3))
    eager = ops.quantize(values(3), "nvfp4")
    assert (q.device, q.dtype, q.shape) == (eager.device, eager.dtype, eager.shape)
    assert_equal(ops.matmul(q, q), ops.matmul(eager, eager))


def test_tracing_records_them_and_meta_tensors_give_shapes():
    w = ops.quantize(values(5), "nvfp4")
    traced = make_fx(lambda x: layer(x, w))(values(3))
    assert_equal(traced(values(3) + 1), layer(values(3) + 1, w))
    q = ops.quantize(torch.empty(2, 3, 64, device="meta"), "nvfp4")
    assert (q.data.shape, ops.dequantize(q).shape, ops.dequantize(q).is_meta) == ((2, 3, 32), (2, 3, 64), True)


def test_buffers_that_do_not_belong_together_are_refused():
    data, scales, tensor_scale = torch.ops.ptxgen.quantize(values(3), "nvfp4")
    with pytest.raises(InputError, match="pass what quantize gave"):
        torch.ops.ptxgen.dequantize([data, scales[:16], tensor_scale], "nvfp4", torch.float32)


def test_they_are_registered_when_first_traced_if_torch_came_later():
    code = """from ptxgen import ops
import torch
f = torch.compile(lambda x: ops.dequantize(ops.quantize(x, "nvfp4")), fullgraph=True, backend="eager")
print(f(torch.zeros(16)).sum().item())"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "0.0\n", done.stderr


def test_cpu_tensors_run_on_the_simulator_in_place_even_beside_a_gpu(driver, monkeypatch):
    monkeypatch.delenv("PTXGEN_DEVICE")
    monkeypatch.setattr(type(get_device("sim")), "array", None)
    q = ops.quantize(values(3), "nvfp4")
    assert (q.device.name, driver.state.calls) == ("sim:sm_120a", 0)
    assert q.data.data_ptr() == q.data.data_ptr()
    assert ops.matmul(q, q).shape == (3, 3)


def test_a_cpu_tensor_is_copied_to_a_gpu_that_is_asked_for(driver, gpu):
    q, reference = ops.quantize(values(3), "nvfp4", device=gpu), ops.quantize(values(3), "nvfp4")
    assert_equal(ops.matmul(q, reference), ops.matmul(reference, q))
    assert [launch.name for launch in driver.launches][-1] == "gemm_nvfp4"


def test_device_arrays_give_device_arrays(backend):
    x = values(3).numpy()
    q, reference = ops.quantize(backend.array(x), "nvfp4"), ops.quantize(x, "nvfp4")
    for ours, theirs in [(ops.dequantize(q), ops.dequantize(reference)), (q.scales, reference.scales)]:
        assert ours.device is backend
        np.testing.assert_array_equal(ours.numpy(), theirs)


@pytest.mark.parametrize("on_device", [False, True])
def test_rows_of_another_library_take_torchs_weights(on_device):
    device, x, w = get_device("sim"), values(3, torch.float16), values(8, torch.float16)
    rows = device.array(x.numpy()) if on_device else x.numpy()
    assert torch.equal(ops.matmul(rows, w, device=device), ops.matmul(x, w, device=device))


def test_a_layer_in_place_of_its_weight_is_named():
    with pytest.raises(InputError, match=r"not a Linear; pass its \.weight"):
        ops.matmul(values(3, torch.float16), torch.nn.Linear(64, 8))


def test_weights_made_from_numpy_compile_and_are_not_taken_for_each_other():
    def linear(x, w, dense):
        return ops.matmul(x, w, bias=bias), ops.matmul(x, dense)

    torch._dynamo.reset()
    x, bias, dense = values(3, torch.float16), np.arange(8, dtype="f4"), values(5, torch.float16).numpy()
    first, second = (ops.quantize(values(8).numpy() * factor, "nvfp4") for factor in (1, -3))
    compiled = torch.compile(linear, fullgraph=True, backend="aot_eager")
    assert_equal(compiled(x, first, dense), linear(x, first, dense))
    assert_equal(compiled(x, second, dense), linear(x, second, dense))


def saved_by_torch(q):
    torch.save({"w": q}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))["w"]


@pytest.mark.parametrize("again", [copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q)), saved_by_torch])
@pytest.mark.parametrize("kind", ["torch", "numpy", "array"])
def test_a_quantised_tensor_is_copied_pickled_and_saved_as_its_own_kind(kind, again):
    device, x = get_device("sim"), values(3)
    make = {"torch": lambda x: x, "numpy": torch.Tensor.numpy, "array": device.array}[kind]
    q = ops.quantize(make(x), "nvfp4")
    other, expected = again(q), np.asarray(ops.dequantize(q))
    ops.quantize(make(x + 1), "nvfp4", out=q)
    assert (repr(other), other.device, type(other.data)) == (repr(q), device, type(q.data))
    np.testing.assert_array_equal(np.asarray(ops.dequantize(other)), expected)


def test_a_tensor_pickled_on_a_gpu_loads_where_there_is_none(gpu, monkeypatch):
    q = ops.quantize(values(3).numpy(), "mxfp8", device=gpu)
    assert pickle.loads(pickle.dumps(q)).device is gpu
    other = pickle.loads(pickle.dumps(q).replace(b"cuda:0", b"cuda:7"))
    assert other.device is get_device("sim")
    np.testing.assert_array_equal(ops.dequantize(other), ops.dequantize(q))
