"""`out=`, which every operation takes."""

import ast
import graphlib
import inspect

import numpy as np
import pytest
import torch
from support.llm import F16, random
from support.paths import ROOT

from ptxgen import ops
from ptxgen.errors import InputError

X, W, ROW = (random(seed, *shape, dtype=F16) for seed, shape in enumerate([(3, 32), (32, 32), (32,)]))
CALLS = {
    "argmax": lambda x, **out: ops.argmax(x, **out),
    "dequantize": lambda x, **out: ops.dequantize(ops.quantize(x, "mxfp8"), **out),
    "elementwise": lambda x, **out: ops.elementwise(lambda k, a: a + 1, x, **out),
    "embedding": lambda x, **out: ops.embedding([2, 0], x, **out),
    "ffn": lambda x, **out: ops.ffn(x, W, W, W, **out),
    "matmul": lambda x, **out: ops.matmul(x, W, residual=x, **out),
    "per_token_cast": lambda x, **out: ops.per_token_cast(x, group=32, **out),
    "rmsnorm": lambda x, **out: ops.rmsnorm(x, ROW, **out),
    "rmsnorm, quantised": lambda x, **out: ops.rmsnorm(x, ROW, out_scheme="nvfp4", **out),
    "sample": lambda x, **out: ops.sample(x, seed=1, **out),
    "swiglu": lambda x, **out: ops.swiglu(x, **out),
}


def values(result):
    return np.asarray(ops.dequantize(result) if isinstance(result, ops.QuantizedTensor) else result)


def test_every_operation_that_returns_an_array_takes_out():
    names = set(ops.__all__) - {"QuantizedTensor", "paged_append"}
    parameters = {name: inspect.signature(getattr(ops, name)).parameters for name in names if "register" not in name}
    assert [name for name, own in parameters.items() if not {"out", "options"} & set(own)] == []


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.sweep(4)
def test_the_result_is_written_to_out_which_is_returned(name):
    out, expected = CALLS[name](-X), CALLS[name](X)
    assert CALLS[name](X, out=out) is out
    np.testing.assert_array_equal(values(out), values(expected))


@pytest.mark.parametrize("name", ["rmsnorm", pytest.param("matmul", marks=pytest.mark.full)])
def test_out_may_be_an_input_overlap_one_or_have_gaps(name):
    expected, whole = CALLS[name](X), torch.cat([X, X])
    for x, out in [(own := X.clone(), own), (whole[:3], whole[1:4]), (X, torch.zeros(3, 64, dtype=F16)[:, ::2])]:
        assert torch.equal(CALLS[name](x, out=out), expected)
    assert torch.equal(whole[4:], X[1:])


@pytest.mark.parametrize(
    ("name", "out", "message"),
    [
        ("rmsnorm", torch.zeros(3, 16), r"out must be \(3, 32\) of float32 here"),
        ("rmsnorm", [0], "out must be an array"),
        ("rmsnorm", np.broadcast_to(np.float16(0), (3, 32)), "cannot be read-only"),
        ("argmax", torch.zeros(3).long(), "of int32 here"),
        ("per_token_cast", X, "out must be a QuantizedTensor"),
    ],
)
def test_an_unfit_out_is_refused(name, out, message):
    with pytest.raises(InputError, match=message):
        CALLS[name](X, out=out)


def test_the_modules_of_ops_import_each_other_in_no_cycle():
    imports = {}
    for path in (ROOT / "ptxgen/ops").rglob("[a-z]*.py"):
        tree = ast.parse(path.read_text())
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
        nodes = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        named = {name for node in nodes for x in node.names for name in (node.module, f"{node.module}.{x.name}")}
        imports[".".join(path.relative_to(ROOT).with_suffix("").parts)] = named
    assert "ptxgen.ops.call" in list(graphlib.TopologicalSorter(imports).static_order())
