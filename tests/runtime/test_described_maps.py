"""Tensor maps that a kernel describes, made by a launch and by a C header."""

import ctypes
import gc
import json
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from support.native import STRICT, gxx, host_library
from support.samples import ByDlpack, ByInterface, load

from ptxgen import Ptr, TensorMap, b16, b64, b128, bf16, f32, get_device, kernel, u8, u16
from ptxgen.errors import BuildError, InputError
from ptxgen.isa.types import e2m1
from ptxgen.runtime import tensor_map
from ptxgen.shipping.header import c_header
from ptxgen.shipping.reading import read_manifest
from ptxgen.sim import tensor_map as simulated

X = np.arange(16 * 128, dtype="u2").reshape(16, 128)
BITS = X.view(ml_dtypes.bfloat16)


@kernel(block=32, grid=1)
def fetch(k, out: Ptr[u16], x: TensorMap, *, swizzle: int = 128, bits: bool = False):
    k.describe(x, element=b16 if bits else bf16, box=(8, 64), swizzle=swizzle, l2_promotion=128)
    stage, mbarrier = k.shared(u16, 512, align=1024), k.shared(b64, 1)
    with k.if_(k.tid.x == 0):
        k.mbarrier_init(mbarrier, 1)
        k.fence_proxy("async")
        k.mbarrier_arrive_expect_tx(mbarrier, 1024)
        k.cp_async_bulk_tensor(stage, (x, [0, 0]), mbarrier)
    k.bar_sync()
    with k.loop():
        k.break_(when=k.mbarrier_try_wait_parity(mbarrier, 0))
    with k.for_(16) as i:
        k.st(out + 32 * i + k.tid.x, k.ld(stage + 32 * i + k.tid.x))


def swizzled(x):
    box = np.zeros((8, 64), "u2")
    box[: len(x)] = x[:8, :64]
    return np.ravel([box.reshape(8, 8, 8)[row, np.arange(8) ^ row] for row in range(8)]).tolist()


def fetched(function, x):
    function.launch(out := function.device.empty(512, "u16"), x)
    return out.numpy().tolist()


class Posing(torch.Tensor):
    """A CPU tensor that says it is the stand-in's memory at `address`."""

    is_cuda = True

    def get_device(self):
        return 0

    def data_ptr(self):
        return self.address


@pytest.fixture
def posing(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)

    def make(array, tensor):
        tensor = tensor.as_subclass(Posing)
        tensor.address = array.address
        return tensor

    return make


def test_a_launch_takes_the_array_and_tells_apart_layouts_at_one_address(backend):
    if backend.target.sm < 90:
        pytest.skip("tensor maps need sm_90")
    function, x = load(backend, fetch), backend.array(BITS)
    for shape in [(16, 128), (16, 128), (32, 64), (4, 512), (16, 128)]:
        assert fetched(function, x.view("bf16", shape)) == swizzled(X.reshape(shape))
    assert fetched(function, ByDlpack(x)) == swizzled(X)
    with pytest.raises(InputError, match=r"Argument 1 \(x\) of fetch is a tensor map of bf16, but .* float16"):
        fetched(function, x.view("f16", X.shape))
    x.close()
    with pytest.raises(InputError, match="has been closed"):
        fetched(function, x)


def test_strided_arrays_are_mapped_in_place_and_bit_types_take_any(sim):
    function = load(sim, fetch)
    assert fetched(function, BITS[::2, 64:]) == swizzled(X[::2, 64:])
    assert fetched(function, torch.from_numpy(X).view(torch.bfloat16)[1::2, 8:]) == swizzled(X[1::2, 8:])
    assert fetched(sim.load(fetch.build(sim.target, bits=True)), X.view("f4")) == swizzled(X)


@pytest.mark.parametrize(
    ("x", "message"),
    [(BITS.T, "last axis must be contiguous"), (BITS[0], "box has 2 axes"), (BITS[:, 1:], "aligned"), (3, "an array")],
)
def test_an_array_that_cannot_be_mapped_is_refused_by_name(sim, x, message):
    with pytest.raises(InputError, match=rf"Argument 1 \(x\) of fetch.*{message}"):
        fetched(load(sim, fetch), x)


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        ("f16", {}, "element=bf16, but this map has element=f16"),
        ("bf16", {"swizzle": 0}, "swizzle=128, but this map has swizzle=0"),
        ("bf16", {"box": (4, 64)}, r"box=\(8, 64\), but this map has box=\(4, 64\)"),
        ("bf16", {"steps": (2, 1)}, "steps="),
        ("bf16", {"fill": "nan"}, "fill=zero"),
    ],
)
def test_a_hand_made_map_must_agree(gpu, dtype, options, message):
    function, x, right = load(gpu, fetch), gpu.array(BITS), {"box": (8, 64), "swizzle": 128}
    assert [fetched(function, gpu.tensor_map(x, **right)) for _ in range(2)] == [swizzled(X)] * 2
    with pytest.raises(InputError, match=rf"Argument 1 \(x\) of fetch .*{message}"):
        fetched(function, gpu.tensor_map(x.view(dtype, X.shape), **right | options))


def test_a_map_over_raw_bytes_follows_the_description(sim):
    function, raw = load(sim, fetch), sim.array(X.view("u1").ravel())
    described = function.manifest.arguments[1].tensor_map
    assert fetched(function, tensor_map.encode_described(sim, raw, described, (8, 64), (512, 2))) == swizzled(X[::2])
    with pytest.raises(InputError, match="must hold 4224 bytes"):
        tensor_map.encode_described(sim, raw, described, (9, 64), (512, 2))


def test_maps_are_encoded_once_and_neither_keep_tensors_nor_wait_for_the_gpu(driver, gpu, posing, monkeypatch):
    function, x, out, calls = load(gpu, fetch), gpu.array(BITS), gpu.empty(512, "u16"), []
    call = gpu._backend.context.driver.call
    monkeypatch.setattr(gpu._backend.context.driver, "call", lambda *a, **k: calls.append(a[0]) or call(*a, **k))
    tensors = [posing(x, torch.empty(16, 128, dtype=torch.bfloat16)[::step]) for step in (1, 1, 2, 1, 2)]
    for tensor in tensors:
        function.launch(out, tensor, grid=1)
    assert calls.count("cuTensorMapEncodeTiled") == 2
    for _ in range(100):
        made = gpu.tensor_map(tensors[0], (8, 64), swizzle=128)
    function.launch(out, made, grid=1)
    alive = [weakref.ref(tensor) for tensor in tensors]
    del tensor, tensors, made
    assert ([ref() for ref in alive], calls.count("cuCtxSynchronize")) == ([None] * 5, 0)
    assert out.numpy().tolist() == swizzled(X)


def test_another_librarys_array_outlives_its_map_until_the_kernel_has_run(gpu):
    function, lent, out = load(gpu, fetch), ByInterface(gpu.array(BITS), typestr="<V2"), gpu.empty(512, "u16")
    function.launch(out, gpu.tensor_map(lent, (8, 64), swizzle=128))
    alive = weakref.ref(lent)
    del lent
    assert alive()
    assert out.numpy().tolist() == swizzled(X)
    gc.collect()
    assert not alive()


def test_the_description_survives_the_manifest(tmp_path):
    manifest, path = fetch.build("sm_90a").manifest, tmp_path / "k.json"
    path.write_text(manifest.to_json())
    assert read_manifest(path).manifest == manifest
    out, x = json.loads(path.read_text())["arguments"]
    assert ("tensor_map" in out, x["tensor_map"]["box"], x["tensor_map"]["element"]) == (False, [8, 64], "bf16")


@pytest.mark.parametrize(
    ("describe", "message"),
    [
        (lambda k, p, m: k.describe(p, element=u8, box=16), "annotated TensorMap"),
        (lambda k, p, m: k.describe(m, element=f32, box=(8, 64), swizzle=128), "wider than the swizzle"),
        (lambda k, p, m: k.describe(m, element=u8, box=[16] * 6), "1 to 5 axes"),
        (lambda k, p, m: k.describe(m, element=b128, box=16), "1 to 8 bytes"),
        (lambda k, p, m: k.describe(m, element=e2m1, box=32), "needs sm_100"),
        (lambda k, p, m: [k.describe(m, element=u8, box=n) for n in (16, 16, 32)], "already described"),
    ],
)
def test_a_bad_description_fails_the_build(describe, message):
    @kernel
    def bad(k, pointer: Ptr, tensor: TensorMap):
        describe(k, pointer, tensor)

    with pytest.raises(BuildError, match=message):
        bad.build("sm_90a")


_HOST = """static k_kernel it;
static CUtensorMap map;
int load(void) { return (int)k_load(&it); }
const void *made(void) { return &map; }
int make(CUdeviceptr x, uint64_t rows, uint64_t columns, uint64_t pitch) {
    const uint64_t shape[2] = {rows, columns};
    return (int)k_make_x(&it, &map, x, shape, pitch ? &pitch : NULL);
}
int run(CUdeviceptr out) { return (int)k_launch(&it, NULL, out, &map); }
"""


def test_a_header_makes_the_same_maps_and_both_clear_bit_85_of_small_strided_ones_on_blackwell(driver, monkeypatch):
    driver.state.gpus, driver.state.sm[0], driver.state.sm[1] = 2, 120, 90
    header = c_header("k", [fetch.build("sm_90a", swizzle=0), fetch.build("sm_120a")])
    gxx("-xc++", "-std=c++11", *STRICT, "-fsyntax-only", "-", source=2 * header)
    library, encode = host_library(driver, header + _HOST), simulated.encode
    library.made.restype, library.make.argtypes = ctypes.c_void_p, [ctypes.c_uint64] * 4

    def like_the_faulty_driver(*arguments):
        return (int.from_bytes(encode(*arguments), "little") | 1 << 85).to_bytes(128, "little")

    for ordinal, swizzle in enumerate([128, 0]):
        gpu = get_device(f"cuda:{ordinal}")
        x, out = gpu.array(np.resize(BITS, (1024, 128))), gpu.empty(512, "u16")
        with gpu._backend.context.current(), monkeypatch.context() as patch:
            assert (library.load(), library.make(x.address, 8, 64, 512)) == (0, 0)
            assert library.run(ctypes.c_uint64(out.address)) == 0
            assert out.numpy().tolist() == (swizzled(X[::2]) if swizzle else X[::2, :64].ravel().tolist())
            assert library.make(x.address, 0, 64, 0) == library.make(x.address, 8, 64, 130) == 1
            patch.setattr(simulated, "encode", like_the_faulty_driver)
            for rows, columns, pitch, small in [(8, 64, 0, 0), (512, 64, 256, 1), (513, 64, 256, 0), (1, 68, 136, 0)]:
                lent = ByInterface(x, shape=(rows, columns), strides=(pitch, 2) if pitch else None, typestr="<V2")
                ours = bytes(gpu.tensor_map(lent, (8, 64), swizzle=swizzle))
                assert (library.make(x.address, rows, columns, pitch), ctypes.string_at(library.made(), 128)) == (
                    0,
                    ours,
                )
                assert int.from_bytes(ours, "little") >> 85 & 1 == (not (small and ordinal == 0))
