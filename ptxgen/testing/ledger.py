"""Tracking which golden files a run wrote, and which belong to no test.

A file's name says which test owns it. So each process of a parallel run can judge by itself, and a test that did not
run keeps its files.
"""

from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from ptxgen.testing.golden import FOLDER, UPDATE, Golden, folder_of, owner_name, owner_of

_KEY = "ptxgen"


class Ledger:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._folders: set[Path] = set()
        self._modules: set[Path] = set()
        self._partly_seen: set[Path] = set()
        self._passed: dict[tuple[Path, str], bool] = {}
        """For every test that was collected, whether it has run to its end."""
        self._used: set[Path] = set()
        self._found: dict[str, set[str]] = defaultdict(set)

    def note(self, golden: Golden) -> None:
        self._used.update(golden.used)
        self._found["written"].update(map(str, golden.written))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if not report.passed:
            self._partly_seen.add(collector.path)
        elif isinstance(collector, pytest.Module):
            self._modules.add(collector.path)
        elif isinstance(collector, pytest.Directory):
            self._folders.add(collector.path)
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Note a collected test. pytest calls this before `-k`, `-m` and the like deselect any."""
        self._passed[item.path, owner_name(item)] = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call":
            self._passed[item.path, owner_name(item)] = report.passed
        return report

    def _orphans(self) -> Iterator[Path]:
        for folder in self._folders:
            for file in folder.glob(f"{FOLDER}/*/*.ptx"):
                if not (folder / f"{file.parent.name}.py").exists():
                    yield file
        collects_some = self._config.getoption("lf", False) or any("::" in word for word in self._config.args)
        for module in self._modules:
            unowned = not collects_some and module not in self._partly_seen
            for file in folder_of(module).glob("*.ptx"):
                if file not in self._used and self._passed.get((module, owner_of(file)), unowned):
                    yield file

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        for kind, paths in getattr(node, "workeroutput", {}).get(_KEY, {}).items():
            self._found[kind].update(paths)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        option = self._config.getoption
        if option("collectonly") or session.exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            return
        self._found["orphans"].update(map(str, self._orphans()))
        if (to_controller := getattr(self._config, "workeroutput", None)) is not None:
            to_controller[_KEY] = {kind: sorted(paths) for kind, paths in self._found.items()}
            return
        for path in map(Path, sorted(self._found["orphans"]) if option(UPDATE) else ()):
            with suppress(OSError):
                path.unlink()
                self._found["orphans"].remove(str(path))
                self._found["deleted"].add(str(path))
                path.parent.rmdir()
        if self._found["orphans"]:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        titles = {
            "written": "golden files written",
            "deleted": "orphaned golden files deleted",
            "orphans": f"golden files that no test uses; {UPDATE} deletes them",
        }
        for kind, title in titles.items():
            if paths := sorted(self._found[kind]):
                terminalreporter.section(title, red=kind == "orphans")
                terminalreporter.line("\n".join(paths))
