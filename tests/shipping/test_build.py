"""Build files, and loading what they make."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ptxgen import Program, Simulator, get_device
from ptxgen.errors import DriverError, InputError, TargetError
from ptxgen.kernels import quantize_nvfp4
from ptxgen.shipping.reading import read_manifest

KERNELS = """from ptxgen import *
print("imported")
@kernel(block=32, grid="cdiv(n, 32)")
def fill(k, out: Ptr[u32], n: Reg[u32], *, add: int = 0, note: str = ""):
    i = k.ctaid.x * 32 + k.tid.x
    k.st(out + i, k.target.sm + add, when=i < n)
@kernel(requires="cvt.rn.satfinite.e2m1x2.f32")
def new(k): ...
def evil(k): ...
evil.__name__ = "../../evil"
evil = kernel(evil)
"""
BUILD = """targets = ["sm_80", "sm_89", "sm_120", "sm_120f", "h100"]
[kernels.fill]
kernel = "mine.py:fill"
[kernels.more]
kernel = "mine.py:fill"
params = { add = 1000, note = "two\\nlines" }
targets = "12.0a"
header = true
cubin = true
"""


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def project(cli):
    Path("src").mkdir()
    Path("src/mine.py").write_text(KERNELS)
    Path("src/build.toml").write_text(BUILD)
    return cli


@pytest.fixture
def built(project):
    done = project("gen src/build.toml -o out")
    assert done == (0, "", "imported\nWrote 14 files under out; 0 were up to date.\n")
    return project


def filled(device, name):
    function = device.load_best("out", name)
    function.launch(out := device.zeros(40, "u32"), 33)
    assert (out.numpy() != 0).sum() == 33
    return function.manifest.target, out.numpy()[32]


def test_a_second_run_touches_only_what_changed(built):
    assert {"more.h", "sm_120a/more.cubin", "sm_90a/fill.json"} < tree("out").keys()
    for path in Path("out").rglob("*.*"):
        os.utime(path, ns=(0, 0))
    Path("src/build.toml").write_text(BUILD.replace("1000", "2000"))
    changed = [row["path"] for row in json.loads(built("gen src/build.toml -o out --json").out) if row["changed"]]
    assert changed == ["out/more.h", *(f"out/sm_120a/more.{suffix}" for suffix in ("cubin", "json", "ptx"))]
    assert sorted(str(path) for path in Path("out").rglob("*.*") if path.stat().st_mtime) == changed


def test_an_edit_of_the_same_size_in_the_same_second_is_seen(built):
    before = Path("src/mine.py").stat()
    Path("src/mine.py").write_text(KERNELS.replace("i < n", "i > n"))
    os.utime("src/mine.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "setp.gt" in built("gen src/mine.py:fill -t sm_80").out


def test_diff_holds_a_folder_against_its_build_file(built):
    assert built("diff out src/build.toml").code == 0
    Path("src/build.toml").write_text(BUILD.replace("1000", "2000").replace('"sm_80"', '"sm_75"'))
    done = built("diff out src/build.toml --json")
    assert {row["path"]: row["status"] for row in json.loads(done.out) if row["path"].endswith(".ptx")} == {
        "out/sm_120a/more.ptx": "differs",
        "out/sm_75/fill.ptx": "missing",
        "out/sm_80/fill.ptx": "orphaned",
    }
    assert (done.code, 'params was {"add": 1000' in done.err) == (1, True)
    assert done.err.endswith("ptxgen gen src/build.toml -o out\n")
    assert "out/sm_80/fill.json is not of this build" in built("gen src/build.toml -o out").err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_like_clean_ones(built, sim, encoding):
    clean = tree("out")
    for path in [Path("src/build.toml"), *Path("out").glob("*/*.json"), *Path("out").glob("*/*.ptx")]:
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert (built("diff out src/build.toml").code, filled(sim, "more")) == (0, ("sm_120a", 1120))
    assert (built("gen src/build.toml -o again").code, tree("again")) == (0, clean)


def test_output_is_the_same_whatever_the_hash_seed_the_folder_and_the_locale(project, tmp_path):
    Path("src/build.toml").write_text(BUILD + '[kernels.quantize_nvfp4]\ntargets = ["sm_80"]\nheader = true')
    for seed, folder, build, locale in [("1", ".", "src/build.toml", "C"), ("2", "src", "build.toml", "C.UTF-8")]:
        environment = os.environ | {"PYTHONHASHSEED": seed, "PTXGEN_CACHE_DIR": f"cache{seed}", "LC_ALL": locale}
        command = [sys.executable, "-m", "ptxgen", "gen", build, "-o", tmp_path / seed]
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    assert tree("1") == tree("2")
    assert not any(str(tmp_path).encode() in data for data in tree("1").values())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[kernels.more]", "[kernels.more", "This is not a TOML build file"),
        ("[kernels.more]", "[kernels.fill]", "twice"),
        ("[kernels.more]", "[kernels.FILL]", "differ only in case"),
        *(("kernels.more", f"kernels.'{name}'", "use a letter") for name in ("../up", "/tmp/x", "a b", "x*/", "", "é")),
        ("header = true", "haeder = true", "Did you mean 'header'"),
        ("header = true", "header = 2026-01-01", '"header" must be true or false, not "2026-01-01"'),
        ('"12.0a"', '"../sm_80"', "Unknown target '../sm_80'"),
        ('"12.0a"', "[]", "'more': It has no targets"),
        (
            "add = 1000",
            "add = [1]",
            "in the kernel 'more', for sm_120a:\nInputError: The parameter add must be a whole",
        ),
        ("add = 1000", "ad = 1", "Did you mean 'add'"),
        ('fill"\n[', 'new"\n[', "in the kernel 'fill', for sm_80"),
        ('fill"\n[', 'evil"\n[', "'../../evil' cannot name a kernel"),
        ('mine.py:fill"\n[', 'gone.py:fill"\n[', "no file src/gone.py"),
        pytest.param(BUILD, "", "lists no kernel", id="empty"),
    ],
)
def test_a_bad_build_file_is_named_and_nothing_is_written(project, old, new, message):
    Path("src/build.toml").write_text(BUILD.replace(old, new))
    done = project("gen src/build.toml -o out")
    assert (done.code, os.listdir()) == (2, ["src"])
    assert "src/build.toml:" in done.err
    assert message in done.err


def test_a_hostile_kernel_name_writes_nothing(project):
    done = project("gen src/mine.py:evil -t sm_80 -t sm_89 --header -o deep/er/out")
    assert (done.code, os.listdir(), "cannot name a kernel" in done.err) == (2, ["src"], True)


def test_one_kernel_goes_to_a_folder_or_to_a_file_with_its_company(project, sim):
    assert project("gen src/mine.py:fill -t h100 -t sm_80 -p add=5 -o out").code == 0
    assert project("gen src/mine.py:fill -t sm_89 -o out/").code == 0
    assert project("gen src/mine.py:fill -t sm_86 --header --cubin -o out/one.ptx").code == 0
    assert {name for name in tree("out") if "fill" not in name} == {"one.ptx", "one.json", "one.h", "one.cubin"}
    assert [filled(sim, "fill"), filled(sim, "one")] == [("sm_89", 89), ("sm_86", 86)]


def test_a_users_own_files_beside_the_ptx_are_kept(project):
    for name in ("case.json", "case.h"):
        Path(name).write_text("mine")
    done = project("gen src/mine.py:fill -t sm_80 --header -o case.ptx")
    assert (done.code, "case.h was not written by ptxgen" in done.err, Path("case.ptx").exists()) == (2, True, False)
    done = project("gen src/mine.py:fill -t sm_80 -o case.ptx")
    assert (done.code, "case.json is not a manifest" in done.err) == (0, True)
    assert Path("case.json").read_text() == Path("case.h").read_text() == "mine"


def test_a_device_gets_the_richest_target_that_it_runs(built):
    gpus = {"sm_86": "sm_80", "sm_90a": "sm_90a", "sm_100a": "sm_89", "sm_121a": "sm_120f"}
    assert {gpu: filled(Simulator(gpu), "fill")[0] for gpu in gpus} == gpus
    with pytest.raises(TargetError, match="Generate it with --target sm_75"):
        filled(Simulator("sm_75"), "fill")
    with pytest.raises(InputError, match="Did you mean 'more'"):
        filled(Simulator(), "moer")


@pytest.mark.parametrize(("version", "target"), [(12090, "sm_120f"), (12080, "sm_120"), (12000, "sm_89")])
def test_an_old_driver_gets_the_best_that_it_compiles(built, driver, version, target):
    driver.state.version = version
    assert filled(get_device("cuda"), "fill")[0] == target


def test_a_cubin_is_loaded_with_the_checks_of_its_manifest(built, driver, gpu):
    with pytest.raises(DriverError, match="INVALID_IMAGE"):  # The stand-in has not been told what it was made from.
        filled(gpu, "more")
    cubin = Path("out/sm_120a/more.cubin")
    driver.sources[cubin.read_bytes()] = Program.read(cubin.with_suffix(".ptx"))
    assert filled(gpu, "more") == ("sm_120a", 1120)
    with pytest.raises(InputError, match="points to u32"):
        gpu.load_best("out", "more").launch(gpu.zeros(1, "f32"), 1)
    cubin.write_bytes(cubin.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"more\.cubin is damaged"):
        filled(gpu, "more")


def test_a_cubin_is_passed_over_where_the_driver_is_too_old_for_it(built, driver):
    driver.state.version = 12080
    assert filled(get_device("cuda"), "more") == ("sm_120a", 1120)


def test_a_manifest_reads_back_as_it_was_written(tmp_path):
    manifest = quantize_nvfp4.build("sm_80").manifest
    (tmp_path / "k.json").write_text(manifest.to_json(added_later=1))
    assert read_manifest(tmp_path / "k.json").manifest == manifest


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "Its format is 2"),
        ({"entry": "other"}, "is not the manifest of"),
        ({"target": "sm_89"}, "is not the manifest of"),
        ({"arguments": [], "grid": None}, "is not the manifest of"),
        ({"arguments": [3]}, "must be an object"),
        ({"block": [0]}, "out of range"),
        ({"dynamic_shared": -1}, "must be 0 or more"),
        ({"grid": ["__import__('os').getpid()"]}, "is not a formula"),
        ({"cubin": {"driver": "new"}}, "a release of CUDA"),
    ],
)
def test_a_manifest_that_is_damaged_or_of_another_kernel_is_refused(project, sim, change, message):
    project("gen src/mine.py:fill -t sm_80 -o out/fill.ptx")
    path = Path("out/fill.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message) as refusal:
        filled(sim, "fill")
    assert "out/fill.json" in str(refusal.value)
