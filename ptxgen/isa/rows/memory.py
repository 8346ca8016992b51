"""Loads, stores, addresses and caches."""

from collections.abc import Iterator

from attrs import evolve

from ptxgen.isa.forms import Family, Form
from ptxgen.isa.needs import HOPPER, Needs, only, since
from ptxgen.isa.rows.words import COMPLETE_TX, HINT, POLICY, PREFETCH, SCOPE, SHARED

_WORD = "b32|u32|s32|f32"
_LONG = "b64|u64|s64|f64"
_SHORT = "b8|b16|u8|u16|s8|s16"
_ELEMENTS = (f"[.v2|v4].{_SHORT}|{_WORD}", f"[.v2].{_LONG}", ".b128")  # At most 16 bytes.
_WIDEST = (f".v8.{_WORD}", f".v4.{_LONG}")
_ALL_SHARED = f"{SHARED}|shared::cluster"
_L1 = "L1::evict_normal|L1::evict_unchanged|L1::evict_first|L1::evict_last|L1::no_allocate"
_L2 = "[.L2::evict_normal|L2::evict_first|L2::evict_last]"
_SPACES = f"const|global|local|{_ALL_SHARED}|param|param::entry"
_CACHES = since("7.4", 80)
_MIXED = "The manual does not list an L2 priority beside a cache operator or `.volatile`."

_ACCESS_NEEDS = {
    **dict.fromkeys([*_L1.split("|"), "L2::64B", "L2::128B"], since("7.4")),
    "L2::256B": _CACHES,
    "b128": since("8.3"),
    "b128 sys": since("8.4"),
    "mmio": since("8.2"),
    "volatile local": since("9.1"),
}


def _accesses(name: str, operands: str, kinds: dict[str, str], others: dict[str, str], prefetch: str) -> Iterator[Form]:
    """Yield the forms of a load or a store.

    `kinds` are the ways to access global memory, each with its cache choices. `others` gives the other state spaces.
    """
    for kind, caches in kinds.items():
        hint = HINT if caches else ""
        yield from (Form(f"{name} {kind}{caches}{hint}{prefetch}{elements}", operands) for elements in _ELEMENTS)
        for elements in _WIDEST:
            yield Form(
                f"{name} {kind}{caches}{_L2}{hint}{prefetch}{elements}", operands, since("8.8", 100), note=_MIXED
            )
    for kind, rest in others.items():
        yield from (Form(f"{name} {kind}{rest}{elements}", operands) for elements in _ELEMENTS)
    ordered = "acquire" if name == "ld" else "release"
    pattern = f"{name} .mmio.relaxed|{ordered}.sys[.global].{_SHORT}|{_WORD}|{_LONG}|b128"
    yield Form(pattern, operands, also={ordered: since("9.3")})


def _multimem(name: str, operands: str, sems: str, weak: bool, tails: dict[str, Needs]) -> Iterator[Form]:
    for ordering in (f".{sems}.{SCOPE}", "[.weak]" if weak else ""):
        yield from (Form(f"{name} {ordering}[.global]{tail}", operands, needs) for tail, needs in tails.items())


_MULTICAST = since("8.1", 90)
_MULTICAST_FP8 = only("8.6", "100f 110f 120a 121a")
_FP8_VECTORS = (".v4|v8.e4m3|e5m2", ".v2|v4|v8.e4m3x2|e5m2x2", "[.v2|v4].e4m3x4|e5m2x4")
_HALF_VECTORS = (".v2|v4|v8.f16|bf16", "[.v2|v4].f16x2|bf16x2")
_INTEGER_REDUCTIONS = (".add.u32|s32|u64", ".min|max.u32|s32|u64|s64", ".and|or|xor.b32|b64")
_FLOAT_SUMS = (".add[.v2|v4].f32", ".add.f64")

FAMILIES = (
    Family(
        "Load",
        "Load one element or a vector. `.nc` promises that nothing writes the data while the kernel runs.",
        *_accesses(
            "ld",
            f"d:T+*V = a:[S]/T, {POLICY}",
            {
                "[.weak][.global]": f"[.ca|cg|cs|lu|cv|{_L1}]",
                ".global.nc": f"[.ca|cg|cs|{_L1}]",
                f".relaxed|acquire.{SCOPE}[.global]": f"[.{_L1}]",
                ".volatile[.global]": "",
            },
            {
                "[.weak]": f".{_ALL_SHARED}|const|local|param|param::entry|param::func[.ca|cg|cs|lu|cv]",
                f".relaxed|acquire.{SCOPE}": f".{_ALL_SHARED}",
                ".volatile": f".{_ALL_SHARED}|local",
            },
            PREFETCH,
        ),
        also=_ACCESS_NEEDS,
    ),
    Family(
        "Uniform load",
        "Load read-only data from an address that the whole warp shares.",
        *(Form(f"ldu [.global]{elements}", "d:T+*V = a:[S]/T") for elements in _ELEMENTS),
        also=_ACCESS_NEEDS,
    ),
    Family(
        "Store",
        "Store one element or a vector.",
        *_accesses(
            "st",
            f"a:[S]/T, b:T+*V, {POLICY}",
            {
                "[.weak][.global]": f"[.wb|cg|cs|wt|{_L1}]",
                f".relaxed|release.{SCOPE}[.global]": f"[.{_L1}]",
                ".volatile[.global]": "",
            },
            {
                "[.weak]": f".{_ALL_SHARED}|local|param|param::func[.wb|cg|cs|wt]",
                f".relaxed|release.{SCOPE}": f".{_ALL_SHARED}",
                ".volatile": f".{_ALL_SHARED}|local",
            },
            "",
        ),
        also=_ACCESS_NEEDS,
    ),
    Family(
        "Asynchronous store",
        "Store to a block of the cluster and signal its mbarrier, or to global memory with release ordering.",
        *(
            Form(
                f"st.async [.weak|cluster][.shared::cluster].{COMPLETE_TX}{elements}",
                "a:[S]/T, b:T*V, mbarrier:[S]/8",
                since("8.1", 90),
                {"b128": since("9.2")},
            )
            for elements in (f"[.v2|v4].{_WORD}", f"[.v2].{_LONG}", ".b128")
        ),
        *(
            Form(f"st.async {ordering}[.global].{_SHORT}|{_WORD}|{_LONG}", "a:[S]/T, b:T", since("8.7", 100))
            for ordering in (".release.gpu|sys", ".mmio.release.sys")
        ),
    ),
    Family(
        "Bulk clear",
        "Write `size` bytes of zeros to shared memory.",
        Form("st.bulk [.weak][.shared::cta]", "a:[S]/8, size:u64(0..16777216..8), value:#u64(0)", since("8.6", 100)),
        Form("st.bulk [.weak][.shared::cta]", "a:[S]/8, size:%u32, value:#u64(0)", since("9.0", 100)),
    ),
    Family(
        "Multicast memory",
        "Reduce from, store to or reduce into the copies of a buffer on several GPUs.",
        *_multimem(
            "multimem.ld_reduce",
            "d:T*V = a:[S]/T",
            "relaxed|acquire",
            True,
            dict.fromkeys((*_INTEGER_REDUCTIONS, *_FLOAT_SUMS), _MULTICAST)
            | {f"{op}{vector}": _MULTICAST for op in (".add[.acc::f32]", ".min|max") for vector in _HALF_VECTORS}
            | {f"{op}{vector}": _MULTICAST_FP8 for op in (".add[.acc::f16]", ".min|max") for vector in _FP8_VECTORS},
        ),
        *_multimem(
            "multimem.st",
            "a:[S]/T, b:T*V",
            "relaxed|release",
            True,
            dict.fromkeys((f".b32|u32|s32|{_LONG}", "[.v2|v4].f32", *_HALF_VECTORS), _MULTICAST)
            | dict.fromkeys(_FP8_VECTORS, _MULTICAST_FP8),
        ),
        *_multimem(
            "multimem.red",
            "a:[S]/T, b:T*V",
            "relaxed|release",
            False,
            dict.fromkeys((*_INTEGER_REDUCTIONS, *_FLOAT_SUMS, *(f".add{v}" for v in _HALF_VECTORS)), _MULTICAST),
        ),
        also={"acc::f32": since("8.2")},
    ),
    Family(
        "Caches",
        "Fetch a line early, lower its priority, or drop it without writing it back.",
        Form("prefetch [.global|local].L1|L2", "a:[S]"),
        Form("prefetch [.global].L2::evict_last|L2::evict_normal", "a:[S]", _CACHES),
        Form("prefetch [.global].L1::32B.valid_addr", "a:[S]", since("9.4", 90)),
        Form("prefetch [.const|param].tensormap", "a:[S]", since("8.0", 90)),
        Form("prefetchu .L1", "a:[generic]"),
        Form("applypriority [.global].L2::evict_normal", "a:[S]/128, size:#u32(128)", _CACHES),
        Form("discard [.global].L2", "a:[S]/128, size:#u32(128)", _CACHES),
    ),
    Family(
        "Cache policies",
        "Make the `policy` operand of an access: for a range of addresses, or for a fraction of the accesses.",
        *(
            Form(
                f"createpolicy.{kind}.L2::evict_last|L2::evict_normal|L2::evict_first|L2::evict_unchanged"
                "[.L2::evict_first|L2::evict_unchanged].b64",
                f"d:u64 = {operands}",
                _CACHES,
            )
            for kind, operands in (
                ("range [.global]", "a:[S], primary_size:u32, size:u32"),
                ("fractional ", "fraction:f32?"),
            )
        ),
        Form("createpolicy.cvt .L2.b64", "d:u64 = property:u64", _CACHES),
    ),
    Family(
        "Address spaces",
        "Turn an address into a generic one or back, or test where a generic one points.",
        Form(f"cvta .{_SPACES}.u64", "d:T = a:T"),
        Form(f"cvta .{_SPACES}.u64", "d:T = a:&"),
        Form(f"cvta.to .{_SPACES}.u64", "d:T = a:T"),
        Form(f"isspacep .{_SPACES}", "p:pred = a:u32+"),
        also={"param": since("7.7")},
    ),
    Family(
        "Cluster addresses",
        "Give the same shared address in another block of the cluster, or the rank of the block that an address is in.",
        *(Form("mapa .shared::cluster.u32|u64", f"d:T = a:{a}, rank:u32", HOPPER) for a in "T&"),
        Form("mapa .u32|u64", "d:T = a:T, rank:u32", HOPPER),
        *(Form("getctarank .shared::cluster.u32|u64", f"d:u32 = a:{a}", HOPPER) for a in "T&"),
        Form("getctarank .u32|u64", "d:u32 = a:T", HOPPER),
    ),
    Family(
        "Stack",
        "Allocate local memory at run time, and free it by restoring the stack pointer.",
        Form("alloca .u32|u64", "d:T = size:T, align:#u32(1/2/4/8/16/32/64/128/256)?", since("7.3")),
        Form("stacksave .u32|u64", "d:T =", since("7.3")),
        Form("stackrestore .u32|u64", "a:%T", since("7.3")),
    ),
)

MISCOMPILED = (
    "ptxas 13.5 accepts `.v8` of 8-bit and 16-bit elements, but makes wrong code of it or crashes: its loads give "
    "zeros, and its stores write one element. Use two `.v4`, or move the bytes as wider words."
)
EIGHT_NARROW_ELEMENTS = tuple(
    evolve(form, pattern=form.pattern.replace(_ELEMENTS[0], f".v8.{_SHORT}"), note=MISCOMPILED)
    for family in FAMILIES
    for form in family.forms
    if form.names in (("ld",), ("st",)) and form.pattern.endswith(_ELEMENTS[0])
)
