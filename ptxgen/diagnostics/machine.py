"""Finding out which driver, GPUs and tools this machine has."""

import platform
from importlib import metadata
from typing import Any

from ptxgen.driver.declarations import Constant
from ptxgen.driver.library import load_driver
from ptxgen.errors import PtxgenError
from ptxgen.isa.features import features_of
from ptxgen.isa.targets import VERSIONS
from ptxgen.runtime.cuda import Gpu
from ptxgen.runtime.select import get_device
from ptxgen.toolchain.assemblers import ASSEMBLERS, get_assembler
from ptxgen.toolchain.tools import find_tool


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _reason(error: PtxgenError) -> dict[str, Any]:
    return {"problem": " ".join(str(error).splitlines())}


def _gpu(ordinal: int) -> dict[str, Any]:
    try:
        gpu = get_device(f"cuda:{ordinal}")
        assert isinstance(gpu, Gpu)
        context = gpu._backend.context
        return {
            "device": gpu.name,
            "name": context.name,
            "target": gpu.target.name,
            "multiprocessors": context.attribute(Constant.DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
            "memory": gpu.memory()[1],
            "shared_per_block": gpu._backend.max_shared,
            "features": [feature.replace("`", "") for feature in features_of(gpu.target)],
        }
    except PtxgenError as error:
        return {"device": f"cuda:{ordinal}", **_reason(error)}


def _assembler(name: str) -> dict[str, Any]:
    try:
        return {"cuda": "{}.{}".format(*get_assembler(name).release)}
    except PtxgenError as error:
        return _reason(error)


def survey() -> dict[str, Any]:
    """Describe the driver, GPUs and tools.

    The result has no path or name of the user's, so it can go in a bug report.
    """
    try:
        driver = load_driver()
        newest = max(version for version in VERSIONS if version.cuda <= driver.release)
        found = {"cuda": "{}.{}".format(*driver.release), "newest_ptx": str(newest)}
        gpus = [_gpu(ordinal) for ordinal in range(driver.query("cuDeviceGetCount"))]
    except PtxgenError as error:
        found, gpus = _reason(error), []
    disassembler = (
        {} if find_tool("nvdisasm") else {"problem": "nvdisasm was not found. Install ptxgen's `cuda` extra."}
    )
    return {
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "packages": {name: version for name in ("ptxgen", "numpy", "torch") if (version := _version(name))},
        "driver": found,
        "gpus": gpus,
        "tools": {**{name: _assembler(name) for name in ASSEMBLERS}, "nvdisasm": disassembler},
    }
