"""The packages' order, the examples and the code in the docs."""

import ast
import runpy
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support.pages import blocks, save_files
from support.paths import ROOT

ORDER = "errors files progress records signatures isa ir formats builder lift layout tiles kernels toolchain".split()
ORDER += [
    "shipping",
    "driver",
    "sim",
    "runtime",
    "tuning",
    "ops",
    "checkpoints",
    "models",
    "nn",
    "diagnostics",
    "cli",
    "testing",
]
ISOLATED = {"driver": {"errors"}, "sim": {"errors", "isa", "ir"}, "layout": {"errors", "signatures"}}


def python(*arguments, cwd=ROOT):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)


def test_the_order_names_every_package():
    assert {path.stem for path in (ROOT / "ptxgen").glob("[a-z]*") if path.name != "py.typed"} == set(ORDER)


@pytest.mark.parametrize("package", ORDER)
def test_a_package_imports_only_from_those_before_it(package):
    imported = set()
    for path in [*(ROOT / "ptxgen").glob(f"{package}.py"), *(ROOT / "ptxgen" / package).rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {f"{prefix}{alias.name}" for alias in node.names}
    ours = {name.split(".")[1] for name in imported if name.startswith("ptxgen.")}
    assert ours - {package} <= ISOLATED.get(package, set(ORDER[: ORDER.index(package)]))


def test_importing_ptxgen_does_not_import_numpy():
    assert python("-c", "import sys, ptxgen, ptxgen.cli; print('numpy' in sys.modules)").stdout == "False\n"


def test_the_first_example_prints_its_result():
    assert python("examples/scale_to_fp8.py").stdout == "[0.5 1.125 -1.5 448]\n"


@pytest.mark.parametrize("name", ["nvfp4_gemm", "low_rank", "hopper_gemm"])
def test_a_gemm_among_the_examples_is_right_but_for_its_rounding_to_bf16(name):
    assert runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]() < 2**-8


@pytest.mark.full
def test_the_demo_runs_a_layer_from_a_folder(tmp_path):
    weights = np.random.default_rng(0).normal(size=(40, 128)).astype(ml_dtypes.bfloat16)
    save_file({"embed.weight": weights, "layer.weight": weights, "norm": weights[0]}, tmp_path / "model.safetensors")
    done = python("examples/demo.py", "--model", tmp_path, "--output", tmp_path / "ptx")
    assert done.returncode == 0, done.stderr
    assert "layer.weight of" in done.stdout
    assert done.stdout.count("ptxas assembled it") == len(list((tmp_path / "ptx").iterdir())) == 4
    assert [line.split()[0] for line in done.stdout.splitlines() if "not timed" in line] == ["sm_120a", *["sm_90a"] * 3]


@pytest.mark.parametrize("name", ["hopper", "blackwell"])
def test_a_walk_through_quotes_its_example(name):
    quoted = {line.strip() for block in blocks(ROOT / f"docs/{name}.md", "py") for line in block.splitlines()}
    assert len(quoted) > 10
    assert quoted <= {line.strip() for line in (ROOT / f"examples/{name}_gemm.py").read_text().splitlines()}


def test_the_demo_names_a_damaged_model(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    done = python("examples/demo.py", "--model", tmp_path, "--output", tmp_path / "ptx")
    assert done.returncode == 2
    assert done.stderr.startswith(f"InputError: {tmp_path}/model.safetensors is cut short")


def test_the_readme_shows_its_kernels_own_ptx_and_result(capsys):
    (code,), (shown,) = (blocks(ROOT / "README.md", language) for language in ("python", "text"))
    exec(code, found := {})
    assert f"# {capsys.readouterr().out.strip()}:" in code
    assert set(shown.splitlines()) <= {line.strip() for line in found["to_fp4"].build("rtx5090").ptx.splitlines()}


PAGES = [path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in path.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
@pytest.mark.sweep(2)
def test_the_code_of_a_page_runs(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    save_files(page, tmp_path)
    done = python("page.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
