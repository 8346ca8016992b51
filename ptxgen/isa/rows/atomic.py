"""Atomics."""

from collections.abc import Iterator

from ptxgen.isa.forms import Family, Form
from ptxgen.isa.needs import EVERYWHERE, HOPPER, Needs, since
from ptxgen.isa.rows.words import COMPLETE_TX, HINT, POLICY, SCOPE, SHARED

_SCALARS = {
    ".and|or|xor{}.b32|b64": EVERYWHERE,
    ".add{}.u32|s32|u64|f32|f64": EVERYWHERE,
    ".inc|dec{}.u32": EVERYWHERE,
    ".min|max{}.u32|s32|u64|s64": EVERYWHERE,
    ".add.noftz{}.f16|f16x2": EVERYWHERE,
    ".add.noftz{}.bf16|bf16x2": HOPPER,
    ".add.noftz{}.f32": since("9.4", 90),
}
_VECTORS = {
    ".add{}.v2|v4.f32": since("8.1", 90),
    ".add.noftz{}.v2|v4.f32": since("9.4", 90),
    ".add|min|max.noftz{}.v2|v4|v8.f16|bf16": since("8.1", 90),
    ".add|min|max.noftz{}.v2|v4.f16x2|bf16x2": since("8.1", 90),
}
_ATOM = f"atom [.relaxed|acquire|release|acq_rel][.{SCOPE}]"
_SHARED = f"{SHARED}|shared::cluster"


def _atomics(start: str, result: str, scalars: dict[str, Needs]) -> Iterator[Form]:
    operands = f"{result}a:[S]/T, b:T*V, {POLICY}"
    yield from (Form(f"{start}[.global]{op.format(HINT)}", operands, n) for op, n in (scalars | _VECTORS).items())
    yield from (Form(f"{start}.{_SHARED}{op.format('')}", operands, needs) for op, needs in scalars.items())


FAMILIES = (
    Family(
        "Atomic with a result",
        "Combine `b` into memory and return what was there. `cas` writes `c` if it finds `b`.",
        *_atomics(_ATOM, "d:T*V = ", _SCALARS | {".exch{}.b32|b64|b128": EVERYWHERE}),
        Form(f"{_ATOM}[.global|{_SHARED}].cas.b16|b32|b64|b128", "d:T = a:[S]/T, b:T, c:T"),
        also={"b128": since("8.3", 90), "b128 sys": since("8.4")},
    ),
    Family(
        "Atomic without a result",
        "Combine `b` into memory.",
        *_atomics(f"red [.relaxed|release][.{SCOPE}]", "", _SCALARS),
    ),
    Family(
        "Asynchronous atomic",
        "Combine `b` into a block of the cluster and signal its mbarrier, or into global memory.",
        *(
            Form(
                f"red.async .relaxed.cluster[.shared::cluster].{COMPLETE_TX}.{op}",
                "a:[S]/T, b:T, mbarrier:[S]/8",
                since("8.1", 90),
                note="ptxas takes `.add.s64`; the manual does not list it." * op.endswith("s64"),
            )
            for op in ("inc|dec.u32", "min|max.u32|s32", "and|or|xor.b32", "add.u32|s32|u64|s64")
        ),
        *(
            Form(f"red.async {ordering}[.global].add.u32|s32|u64|s64", "a:[S]/T, b:T", since("8.7", 100))
            for ordering in (".release.gpu|sys", ".mmio.release.sys")
        ),
    ),
)
