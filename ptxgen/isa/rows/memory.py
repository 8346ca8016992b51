"""Loads, stores, atomics and asynchronous copies."""

from ptxgen.isa.forms import AMPERE, EVERYWHERE, Family, Form, Needs

_NARROW = "b8|b16|b32|u8|u16|u32|s8|s16|s32|f32"
_ELEMENTS = (f"[.v2|v4].{_NARROW}", "[.v2].b64|u64|s64|f64")  # At most 16 bytes.
_STORED = {"global": EVERYWHERE, "shared": EVERYWHERE, "shared::cta": Needs("7.8")}
_LOADED = _STORED | {"global.nc": EVERYWHERE, "param": EVERYWHERE}
_COPY_SIZES = {"ca": "4/8/16", "cg": "16"}
_COPY_TAILS = {"": AMPERE, ", src_size:u32(0..16)": AMPERE, ", ignore_src:pred": Needs("7.5", sm=80)}

FAMILIES = (
    Family(
        "ld",
        "Load; `.nc` promises that nothing writes the data while the kernel runs.",
        *(
            Form(f"ld.{space}{elements}", "d:T+*V = a:[S]", needs)
            for space, needs in _LOADED.items()
            for elements in _ELEMENTS
        ),
    ),
    Family(
        "st",
        "Store.",
        *(
            Form(f"st.{space}{elements}", "a:[S], b:T+*V", needs)
            for space, needs in _STORED.items()
            for elements in _ELEMENTS
        ),
    ),
    Family("cvta", "Turn a generic address into a global one.", Form("cvta.to.global.u64", "d:T = a:T")),
    Family(
        "red",
        "Combine a value into memory, atomically.",
        Form("red.global.add|min|max.u32|s32|u64", "a:[S], b:T"),
    ),
    Family(
        "cp.async",
        "Copy from global to shared memory in the background; bytes that are not read become zeros.",
        *(
            Form(f"cp.async.{cache}.shared.global", f"dst:[shared], src:[global], size:#({sizes}){tail}", needs)
            for cache, sizes in _COPY_SIZES.items()
            for tail, needs in _COPY_TAILS.items()
        ),
        Form("cp.async.commit_group|wait_all", "", AMPERE),
        Form("cp.async.wait_group", "pending:#", AMPERE),
    ),
)
