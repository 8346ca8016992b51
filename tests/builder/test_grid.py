import json

import numpy as np
import pytest
from support.samples import load

from ptxgen import Ptr, Reg, f32, kernel, s32, u32, u64
from ptxgen.errors import BuildError, InputError
from ptxgen.kernels import CATALOGUE


def sized(grid):
    @kernel(block=1, grid=grid)
    def blocks(k, out: Ptr[u32], n: Reg[u64], m: Reg[s32], x: Reg[f32], *, tile: int = 4, flag: bool = True):
        for axis, size in enumerate((k.nctaid.x, k.nctaid.y, k.nctaid.z)):
            k.st(out + axis, size)

    return blocks


def test_a_launch_takes_the_declared_grid_unless_it_is_given_one(backend):
    function, out = load(backend, sized(("cdiv(n, tile)", "min(m, 3)"))), backend.zeros(3, "u32")
    for n, m, grid, expected in [
        (9, 2, {}, [3, 2, 1]),
        (8, 7, {}, [2, 3, 1]),
        (np.int64(17), 1, {}, [5, 1, 1]),
        (9, 2, {"grid": 7}, [7, 1, 1]),
        (0, 2, {}, [7, 1, 1]),
    ]:
        function.launch(out, n, m, 0.0, **grid)
        assert out.numpy().tolist() == expected
    function.prepare(out, 21, 2, 0.0)()
    assert out.numpy().tolist() == [6, 2, 1]


def test_the_manifest_has_the_formulas_with_the_parameters_filled_in():
    program = sized(lambda tile, flag: (" cdiv(n,tile)*(m+1)  # */ note", 2 * tile)).build("sm_120a", tile=16)
    manifest = json.loads(program.manifest.to_json())
    assert (manifest["grid"], manifest["driver"]) == (["cdiv(n, 16) * (m + 1)", "32", "1"], "12.8")


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("cdiv(nn, 4)", "Did you mean 'n'"),
        *((name, f"Unknown integer in the grid '{name}'") for name in ("out", "x", "flag")),
        *((text, "is not a formula") for text in ("n / 4", "n ** 2", "-n", "1.5", "True", "n.real", "", "n\0", "n; 1")),
        *((text, "is not a formula") for text in ("print(n, 1)", "min(n)", "min(n, 1, key=n)", f"{2**64}", -1)),
        pytest.param("1+" * 300 + "1", "up to 500 characters", id="long"),
        pytest.param("(" * 240 + "n" + ")" * 240, "is not a formula", id="deep"),
        *((sizes, "one to three") for sizes in ((), (1, 1, 1, 1), 2.0)),
    ],
)
def test_anything_but_a_formula_is_refused_while_building(grid, message):
    with pytest.raises(BuildError, match=message):
        sized(grid).build("sm_80")


@pytest.mark.parametrize(
    ("grid", "n", "m", "message"),
    [
        ("n // m", 1, 0, "by zero"),
        ("n - 2 + 5", 1, 0, "comes to -1"),
        ("m + 5", 1, -1, "comes to -1"),
        ("n * n // n", 2**32, 0, f"comes to {2**64}"),
        ("n", 1.5, 0, "'float' object"),
        ((1, "n"), 65536, 0, "out of range"),
        (None, 1, 1, "does not declare its grid"),
    ],
)
def test_a_grid_that_cannot_be_worked_out_is_refused(sim, grid, n, m, message):
    with pytest.raises(InputError, match=message):
        load(sim, sized(grid)).launch(sim.zeros(3, "u32"), n, m, 0.0)


@pytest.mark.parametrize(
    ("name", "rows", "columns", "grid"),
    [
        ("quantize_nvfp4", 129, 192, [3, 2, 1]),
        ("quantize_nvfp4", 128 * 65536, 64, [1, 32768, 2]),
        ("dequantize_nvfp4", 128, 65, [2, 1, 1]),
        ("absmax", 1, 8193, [2, 1, 1]),
        ("relayout_scales", 70000, 257, [2, 65535, 1]),
    ],
)
def test_the_casts_declare_their_grids(name, rows, columns, grid):
    assert CATALOGUE[name].build("sm_120a").manifest.grid.evaluate({"rows": rows, "columns": columns}) == grid
