"""Short ways to run a few instructions."""

import numpy as np

from ptxgen import Program, Ptr, kernel
from ptxgen.formats.dtypes import as_dtype
from ptxgen.toolchain.ptxas import assemble


def apply(device, function, result_type, *columns):
    """`function(k, *registers)` for each row; a column is (type, values)."""
    count = len(columns[0][1])
    host_type = {
        type_: as_dtype(str(type_).replace("b", "u") if type_.kind == "bits" else str(type_))
        for type_, _ in (*columns, (result_type, 0))
    }

    @kernel(block=128)
    def rows(k, out: Ptr, a: Ptr, b: Ptr, c: Ptr):
        i = k.ctaid.x * 128 + k.tid.x
        k.ret(when=i >= count)
        values = [k.ld(pointer.view(type_) + i) for pointer, (type_, _) in zip((a, b, c), columns, strict=False)]
        k.st(out.view(result_type) + i, function(k, *values))

    inputs = [device.array(np.asarray(values, host_type[type_])) for type_, values in columns]
    out = device.empty(count, host_type[result_type])
    assemble(program := rows.build(device.target))  # What the builder lets through, ptxas must take too.
    device.load(program).launch(out, *(inputs * 3)[:3], grid=-(-count // 128))
    return out.numpy()


def module(body, target="sm_120a"):
    """A kernel around `body`, with %tid.x in %t, its argument in %base and that plus 4 * %t in %out."""
    return f""".version 8.8
.target {target}
.address_size 64
.visible .entry test(.param .u64 buffer) {{
.reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<9>, %t, %s; .reg .b64 %base, %out; .shared .align 16 .b8 tile[1024];
ld.param.u64 %base, [buffer]; mov.u32 %t, %tid.x; mad.wide.u32 %out, %t, 4, %base;
mov.u32 %s, tile; mad.lo.u32 %s, %t, 4, %s;
{body}
}}"""


def run(device, body, threads=32, initial=None):
    """The words of the buffer afterwards. `body` starts at line 8."""
    buffer = device.array(np.zeros(threads, np.uint32) if initial is None else np.asarray(initial, np.uint32))
    function = device.load(program := Program(module(body, device.target)))
    assemble(program)  # The simulator is tested on real PTX alone.
    function.launch(buffer, grid=1, block=threads)
    return buffer.numpy().tolist()
