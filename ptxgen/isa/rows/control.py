"""Branches, and what threads do together."""

from ptxgen.isa.forms import Family, Form

FAMILIES = (
    Family("branch", "Jump, or end the thread.", Form("bra[.uni]", "target:label"), Form("ret|exit")),
    Family(
        "bar",
        "Wait for the whole block, or for a number of its threads.",
        Form("bar.sync", "barrier:u32(0..15)"),
        Form("bar.sync", "barrier:u32(0..15), threads:u32"),
    ),
    Family(
        "shfl",
        "Read a register of another lane of the warp.",
        *(
            Form("shfl.sync.up|down|bfly|idx.b32", f"d:{result} = a:T, lane:T, clamp:T, members:T")
            for result in ("T", "T|pred")
        ),
    ),
)
