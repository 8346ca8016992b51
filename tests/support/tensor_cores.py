"""Running one tensor-core instruction on stacks of matrices, and the published model of it in plain fractions."""

import math
from fractions import Fraction

import numpy as np

from ptxgen.diagnostics import fragments
from ptxgen.formats.dtypes import as_dtype

DEPTHS = {"tf32": 8, "f16": 16, "bf16": 16, "e4m3": 32, "e5m2": 32}
LEAST = {"f32": -126, "tf32": -126, "bf16": -126, "f16": -14, "e5m2": -14, "e4m3": -6, "ue4m3": -6, "ue8m0": -127}

_KERNEL = """.version 8.8
.target {target}
.address_size 64
.visible .entry test(.param .u64 buffer) {{
.shared .align 1024 .b8 tile[2048]; .reg .b32 %r<32>, %t, %s, %i; .reg .b64 %at, %b; .reg .pred %p;
mov.u32 %t, %tid.x; mov.u32 %i, %ctaid.x; mad.lo.u32 %i, %i, {threads}, %t; mov.u32 %s, tile;
ld.param.u64 %at, [buffer]; mad.wide.u32 %at, %i, {size}, %at;
{loads}
{body}
{stores}
}}"""
_WGMMA = """mad.lo.u32 %i, %t, 4, %s; st.shared.b32 [%i], {b}; shr.u32 %s, %s, 4; and.b32 %s, %s, 0x3FFF;
cvt.u64.u32 %b, %s; or.b64 %b, %b, {descriptor}; setp.eq.u32 %p, %t, %t;
fence.proxy.async; bar.sync 0; wgmma.fence.sync.aligned;
wgmma.mma_async.sync.aligned.m64n8k{depth}.{sums}.{name}.{name} {{{c}}}, {{{a}}}, %b, %p, 1, 1{transposes};
wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""


def _launch(device, body, **registers):
    """Each of `registers` is [matrix, register, thread]; `body` overwrites `c`, which is returned."""
    words, names, first = np.concatenate(list(registers.values()), axis=1), {}, 0
    for name, held in registers.items():
        names[name] = ", ".join(f"%r{first + i}" for i in range(held.shape[1]))
        first += held.shape[1]
    text = _KERNEL.format(
        target=device.target,
        threads=words.shape[2],
        size=4 * first,
        loads=" ".join(f"ld.global.b32 %r{i}, [%at+{4 * i}];" for i in range(first)),
        body=body(**names),
        stores=" ".join(f"st.global.b32 [%at+{4 * i}], %r{i};" for i in range(registers["c"].shape[1])),
    )
    buffer = device.array(np.ascontiguousarray(words.swapaxes(1, 2)))
    device.load(text).launch(buffer, grid=len(words), block=words.shape[2])
    return buffer.numpy().swapaxes(1, 2)[:, : registers["c"].shape[1]]


def _operands(matrices, name):
    return np.array([fragments.operand_registers(fragments.encoded(matrix, name)) for matrix in matrices])


def _run(device, body, c, sums, **registers):
    words = _launch(device, body, c=np.array([fragments.sum_registers(matrix, sums) for matrix in c]), **registers)
    places = fragments.sum_registers(np.arange(c[0].size).reshape(c[0].shape), "s32").T.ravel()
    d = np.empty((len(c), c[0].size), as_dtype(sums))
    d[:, places] = np.ascontiguousarray(words.swapaxes(1, 2)).view(d.dtype).reshape(d.shape)
    return d.reshape(c.shape)


def mma(device, a, b, c, name, sums="f32"):
    """A is [matrix, 16, K], B [matrix, 8, K] and C [matrix, 16, 8]."""
    spelling = f"mma.sync.aligned.m16n8k{a.shape[2]}.row.col.{sums}.{name}.{name}.{sums}"

    def body(c, a, b):
        return f"{spelling} {{{c}}}, {{{a}}}, {{{b}}}, {{{c}}};"

    return _run(device, body, c, sums, a=_operands(a, name), b=_operands(b, name))


def scaled_mma(device, a, b, c, scales_a, scales_b, name, scale_name):
    """As `mma`, with scales [matrix, row, block]."""
    count, lane = scales_a.shape[2], np.arange(32)
    kind = "mxf8f6f4" if count == 1 else "mxf4nvf4"
    spelling = f"mma.sync.aligned.m16n8k{a.shape[2]}.row.col.kind::{kind}.block_scale.scale_vec::{count}X"

    def body(c, a, b, x, y):
        operands = f"{{{c}}}, {{{a}}}, {{{b}}}, {{{c}}}, {x}, {{0, 0}}, {y}, {{0, 0}}"
        return f"{spelling}.f32.{name}.{name}.f32.{scale_name} {operands};"

    def words(scales, rows):
        codes = np.tile(scales, 4 // count).astype(as_dtype(scale_name.replace("ue4m3", "e4m3")))
        return codes.view(np.uint32)[:, rows].swapaxes(1, 2)

    x, y = words(scales_a, lane // 4 + lane % 2 * 8), words(scales_b, lane // 4)
    return _run(device, body, c, "f32", a=_operands(a, name), b=_operands(b, name), x=x, y=y)


def wgmma(device, a, b, c, name, sums="f32"):
    """As `mma`, with 64 rows."""
    images = [fragments.shared_image(fragments.encoded(matrix, name), 0, transposed=False) for matrix in b]
    facts = {"descriptor": images[0][1], "depth": a.shape[2], "transposes": ", 0" * (a.shape[2] == 16)}

    def body(**names):
        return _WGMMA.format(**names, **facts, sums=sums, name=name)

    tiles = np.array([image[:512].view(np.uint32)[None] for image, _ in images])
    return _run(device, body, c, sums, a=_operands(a, name), b=tiles)


def wmma(device, a, b, c, name, sums="f32"):
    """As `mma`, with 16 columns."""
    shape, depth = f"m16n16k{a.shape[2]}", a.shape[2]
    types, count = (f"{sums}.{sums}", 8) if name == "f16" else (f"f32.{name}.{name}.f32", 4)
    inputs = [np.ascontiguousarray(fragments.encoded(x, name)) for x in (a, b)] + [c.astype(as_dtype(sums))]
    x, y, z = (
        "{" + ", ".join(f"%r{first + i}" for i in range(size)) + "}"
        for first, size in ((0, count), (8, count), (16, 8 if sums == "f32" else 4))
    )
    places = " ".join(
        f"ld.param.u64 %{p}, [{p}]; mad.wide.u32 %{p}, %i, {held[0].nbytes}, %{p};"
        for p, held in zip("abc", inputs, strict=True)
    )
    text = f""".version 8.8
.target {device.target}
.address_size 64
.visible .entry test(.param .u64 a, .param .u64 b, .param .u64 c) {{
.reg .b32 %r<24>, %i; .reg .b64 %a, %b, %c; mov.u32 %i, %ctaid.x; {places}
wmma.load.a.sync.aligned.row.{shape}.global.{name} {x}, [%a], {depth};
wmma.load.b.sync.aligned.col.{shape}.global.{name} {y}, [%b], {depth};
wmma.load.c.sync.aligned.row.{shape}.global.{sums} {z}, [%c], 16;
wmma.mma.sync.aligned.row.col.{shape}.{types} {z}, {x}, {y}, {z};
wmma.store.d.sync.aligned.row.{shape}.global.{sums} [%c], {z}, 16;
}}"""
    arrays = [device.array(held) for held in inputs]
    device.load(text).launch(*arrays, grid=len(a), block=32)
    return arrays[2].numpy()


def inner_products(run, device, a, b, c, name, sums="f32"):
    """a . b + c for each row, from the diagonals of as many matrices as that takes."""
    rows, columns = {mma: (16, 8), wmma: (16, 16), wgmma: (64, 8)}[run]
    count, i = len(a) // 8, np.arange(8)
    left, right, addends = (
        np.zeros((count, *shape)) for shape in [(rows, DEPTHS[name]), (columns, DEPTHS[name]), (rows, columns)]
    )
    left[:, :8, : a.shape[1]], right[:, :8, : a.shape[1]] = a.reshape(count, 8, -1), b.reshape(count, 8, -1)
    addends[:, i, i] = c.reshape(count, 8)
    return run(device, left, right, addends, name, sums)[:, i, i].ravel()


def exponent(value, name):
    return max(math.frexp(value)[1] - 1, LEAST[name])


def modelled_step(terms, c, sums, bits, floor):
    """One step of the adder. A term is a value and its exponent; one that must not count is left out."""
    if not math.isfinite(plain := sum(value for value, _ in terms) + c):
        return plain
    terms = terms + [(c, exponent(c, sums))] * bool(c != 0)
    grid = Fraction(2) ** (max([floor, *(power for _, power in terms)]) - bits)
    total = sum(math.trunc(Fraction(value) / grid) for value, _ in terms) * grid
    if sums == "f16":
        return float(np.float16(float(total))) + 0.0
    last = Fraction(2) ** (exponent(total, "f32") - min(bits, 23))
    return float(np.float32(float(math.trunc(total / last) * last)))
