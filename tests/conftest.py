import gc
import shutil
from collections import Counter

import pytest
import stand_in
from support.cli import cli  # noqa: F401

import ptxgen
from ptxgen.driver import library
from ptxgen.runtime import cuda_kernels, select


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a `sweep(n)`, all but each nth case become `full`. Each device counts apart."""
    seen = Counter()
    for item in items:
        if (sweep := item.get_closest_marker("sweep")) and not item.get_closest_marker("full"):
            key = item.function, item.callspec.params.get("device")
            if seen[key] % sweep.args[0]:
                item.add_marker("full")
            seen[key] += 1


@pytest.fixture(autouse=True, scope="module")
def _settled_heap():
    """Kernels that earlier modules loaded are millions of objects, which each collection would walk again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("PTXGEN_DEVICE", "sim")
    monkeypatch.setenv("PTXGEN_SANITIZE", "strict")
    monkeypatch.setenv("PTXGEN_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def sim(ptx_simulator):
    return ptx_simulator


@pytest.fixture(scope="session")
def libcuda(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def driver(libcuda, tmp_path, monkeypatch):
    """A fresh copy of the stand-in, whose GPUs are `cuda:N` for the test."""
    path = shutil.copy(libcuda, tmp_path)
    fake, assemble = stand_in.StandIn(path), cuda_kernels.cached_assembly

    def assemble_and_tell(assembler, program, target):
        fake.sources[(assembly := assemble(assembler, program, target)).cubin] = program
        return assembly

    monkeypatch.setattr(cuda_kernels, "cached_assembly", assemble_and_tell)
    monkeypatch.setattr(library, "library_names", lambda: (str(tmp_path / "absent.so"), str(path)))
    monkeypatch.setattr(select, "_DEVICES", {key: d for key, d in select._DEVICES.items() if not isinstance(key, int)})
    library.load_driver.cache_clear()
    yield fake
    library.load_driver.cache_clear()
    select._first_gpu.cache_clear()
    assert fake.crashes == []


@pytest.fixture
def gpu(driver):
    """The stand-in's first."""
    return ptxgen.get_device("cuda")


@pytest.fixture(params=["sim", "stand-in", "gpu"])
def backend(request):
    """A device on each of the three back ends."""
    return request.getfixturevalue({"sim": "sim", "stand-in": "gpu", "gpu": "ptx_gpu"}[request.param])


@pytest.fixture(scope="session")
def fp4_device(device):
    if device.target.family != 120:
        pytest.skip(f"{device} is not of the sm_120 family")
    return device


@pytest.fixture(scope="session")
def smollm2():
    """A function from a tensor's name to its values, for SmolLM2-135M-Instruct."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    try:
        path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    except Exception as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {type(error).__name__}")
    with safe_open(path, framework="numpy") as file:
        yield file.get_tensor


@pytest.fixture
def runners(monkeypatch):
    """The loaded launch records that run during the test, in order."""
    from ptxgen.ops.launching import Runner

    seen, values = [], Runner.values
    monkeypatch.setattr(Runner, "values", lambda self, *given: seen.append(self) or values(self, *given))
    return seen
