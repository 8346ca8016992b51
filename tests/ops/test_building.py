"""The cache of generated PTX."""

import numpy as np
import pytest

from ptxgen import kernels, ops
from ptxgen.builder.kernel import Kernel
from ptxgen.isa.targets import get_target
from ptxgen.ops import building

HOPPER = get_target("sm_90a")


@pytest.fixture
def built(monkeypatch, tmp_path):
    """The names of the kernels that are built during the test, which has an empty cache."""
    names, build = [], Kernel.build
    monkeypatch.setenv("PTXGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        Kernel, "build", lambda self, *given, **params: names.append(self.name) or build(self, *given, **params)
    )
    monkeypatch.setattr(building, "_code_digest", lambda: "one")
    return names


@pytest.mark.parametrize("name", ["rmsnorm", "gemm_bf16"])
def test_a_program_comes_back_whole_without_being_built(built, name):
    first, second = (building.cached_build(kernels.CATALOGUE[name], HOPPER, {}) for _ in range(2))
    assert built == [name]
    assert (second.ptx, second.source, second.origins) == (first.ptx, first.source, first.origins)
    assert second.manifest.to_json() == first.manifest.to_json()


def test_other_parameters_another_target_other_code_and_damage_each_build_again(built, monkeypatch, tmp_path):
    def builds(target=HOPPER, **params):
        built.clear()
        building.cached_build(kernels.embedding, target, params)
        return bool(built)

    assert [builds(), builds(width=4096), builds(width=8), builds(get_target("sm_80"))] == [True, False, True, True]
    for path in (tmp_path / "ptx").iterdir():
        path.write_bytes(path.read_bytes().replace(b"ld.", b"st."))
    assert [builds(), builds()] == [True, False]
    monkeypatch.setattr(building, "_code_digest", lambda: "two")
    assert builds()


def test_the_digest_follows_the_source_and_is_withheld_after_an_edit(monkeypatch, tmp_path):
    def digest(text, imported_at):
        (tmp_path / "a.py").write_text(text)
        monkeypatch.setattr(building, "_IMPORTED_AT", imported_at)
        return building._code_digest.__wrapped__()

    monkeypatch.setattr(building, "_PACKAGE", tmp_path)
    assert digest("a", np.inf) == digest("a", np.inf) != digest("b", np.inf)
    assert digest("a", 0) is None


def test_a_callers_function_is_never_cached(built, tmp_path):
    assert [ops.elementwise(f, np.float32([3]))[0] for f in (lambda k, x: x + 1, lambda k, x: x + 2)] == [4, 5]
    assert not list(tmp_path.iterdir())
