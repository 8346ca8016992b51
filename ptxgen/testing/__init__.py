"""The pytest plugin: golden PTX, and devices to run kernels on. pytest finds it once ptxgen is installed."""

from collections.abc import Iterator

import pytest

import ptxgen
from ptxgen.builder.origin import authors_traceback
from ptxgen.errors import InputError, NoGpuError, PtxgenError
from ptxgen.isa.targets import DEFAULT_TARGET, get_target
from ptxgen.testing.golden import UPDATE, Golden
from ptxgen.testing.ledger import Ledger

__all__ = ["Golden"]

_LEDGER = pytest.StashKey[Ledger]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ptxgen")
    group.addoption(UPDATE, action="store_true", help="Write golden PTX files, and delete the orphaned ones.")
    group.addoption(
        "--ptx-target",
        default=DEFAULT_TARGET.name,
        metavar="TARGET",
        help=f"What the simulator of the device fixture stands for (default: {DEFAULT_TARGET}).",
    )
    parser.addini("ptx_strict", "Give the fixtures' simulator the strict sanitiser.", type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    try:
        get_target(config.getoption("--ptx-target"))
    except InputError as error:
        raise pytest.UsageError(f"--ptx-target: {error}") from None
    config.stash[_LEDGER] = ledger = Ledger(config)
    config.pluginmanager.register(ledger)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """Remove ptxgen's frames from the traceback of its errors, which already quote the line at fault."""
    if call.excinfo and call.excinfo.errisinstance(PtxgenError) and not item.config.getoption("fulltrace"):
        traceback, _ = authors_traceback(call.excinfo.tb)
        call.excinfo = pytest.ExceptionInfo.from_exception(call.excinfo.value.with_traceback(traceback))


@pytest.fixture
def ptx_golden(request: pytest.FixtureRequest) -> Iterator[Golden]:
    """A function that compares a program with the test's golden PTX file, and fails the test if they differ."""
    yield (golden := Golden(request.node, update=request.config.getoption(UPDATE)))
    request.config.stash[_LEDGER].note(golden)


@pytest.fixture(scope="session")
def ptx_simulator(pytestconfig: pytest.Config) -> "ptxgen.Simulator":
    """The simulator, with the sanitiser on; with its strict setting if the project sets `ptx_strict`."""
    target = pytestconfig.getoption("--ptx-target")
    return ptxgen.Simulator(target, sanitize="strict" if pytestconfig.getini("ptx_strict") else True)


@pytest.fixture(scope="session")
def ptx_gpu() -> "ptxgen.Device":
    """The first GPU. Without one, the test is skipped."""
    try:
        return ptxgen.get_device("cuda")
    except NoGpuError:
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session", params=["sim", "gpu"])
def device(request: pytest.FixtureRequest) -> "ptxgen.Device":
    """The sanitised simulator, and then a GPU where there is one."""
    return request.getfixturevalue({"sim": "ptx_simulator", "gpu": "ptx_gpu"}[request.param])
