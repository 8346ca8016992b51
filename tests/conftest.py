import pytest

import ptxgen
from ptxgen.errors import NoGpuError


@pytest.fixture(autouse=True)
def _simulator_by_default(monkeypatch):
    monkeypatch.setenv("PTXGEN_DEVICE", "sim")
    monkeypatch.setenv("PTXGEN_SANITIZE", "1")


@pytest.fixture(scope="session")
def sim():
    return ptxgen.Simulator(sanitize=True)


@pytest.fixture(scope="session", params=["sim", "gpu"])
def device(request, sim):
    """The simulator, and then a GPU where there is one."""
    if request.param == "sim":
        return sim
    try:
        return ptxgen.get_device("cuda")
    except NoGpuError:
        pytest.skip("there is no GPU")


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
