"""The parts of PTX that the table leaves out. `ptxgen check` leaves them to ptxas, and `k.raw` can write them."""

import re

UNCOVERED = {
    "Textures and surfaces": r"(tex|tld4|txq|istypep|suld|sust|sured|suq)(\.|$)",
    "`fabric`, `spcompress`, `spdecompress` and `trace`, from PTX 9.3 on": r".*\b(fabric|sp(de)?compress|trace)\b",
    "The asynchronous forms of `multimem` and `applypriority`": r"(multimem|applypriority)\..*\basync\b",
    "Reports, overrides and allocation classes of copies, mbarriers and tensor maps, from PTX 9.3 on": (
        r".*\.(mbarrier::report|override|phase_type|alloc_class|im2col_no_offs::w)"
    ),
    "Scopes on bulk copies, from PTX 9.3 on": r"cp\.(reduce\.)?async\.bulk\..*\b(weak|relaxed)\b",
    "`tcgen05.mma` with `kind::ti16`, `decompress` or `collector::b::`": r".*\.(kind::ti16|decompress|collector::b::)",
    "Arithmetic that mixes `f32x2` with packed halves, on sm_107": r"(add|sub|mul|fma)\.(?=.*f32x2)(?=.*f16x2)",
}

_TYPE = r"(.*?\.([bfsu]\d+|[bt]f\d+|u?e\dm\d)\b)"

TOLERATED = {
    "`rcp` on f64 with both a rounding and `.ftz`, of which ptxas makes a wrong constant": r"rcp(?=.*\.ftz).*\.f64",
    "`addc.sat` and `subc.sat`": r"(add|sub)c\b.*\.sat",
    "A surplus type on a matrix instruction": (
        rf"mma\b(?!.*block_scale){_TYPE}{{5}}|(mma\b{_TYPE}{{4}}|wmma\.(load|store)\b){_TYPE}{{2}}|tcgen05\..*b\dx16"
    ),
    "`.min` and `.max` of halves on `multimem.red`": r"multimem\.red\b.*\.(min|max)\b.*f16",
    "`red.async` to global memory with another operation than `.add`": r"red\.async\b.*\.release",
    "`red.async.relaxed` with a scope beyond the cluster": r"red\.async\b.*\.relaxed\.(gpu|sys)",
    "`testp` without a test": r"testp\.f\d+$",
    "`fma` on bf16 with another rounding than `.rn`": r"fma(?=.*\.r[zmp]\b)(?!.*f32).*\.bf16",
    "`kind::f8f6f4` in the shape m16n8k16": r"mma\.(?=.*m16n8k16).*kind::f8f6f4",
    "`cvt.pzo` with `.rm`, `.rp` or `.ftz`": r"cvt(?=.*\.pzo)(?=.*\.(rm|rp|ftz)\b)(?=.*\.b?f16\b)",
    "`st.async` without its ordering or its mbarrier's qualifier, or on the block's own shared memory": r"st\.async\.",
    "`.acc` on `multimem.st` and `multimem.red`": r"multimem\.(st|red)\b.*\.acc::",
    "A second cache level on `prefetch.valid_addr`": r"prefetch\b.*\.valid_addr",
    "A field on `tensormap.cp_fenceproxy`": r"tensormap\.cp_fenceproxy\.",
    "`.async`, `.sync_restrict` or a state space on other fences than theirs": (
        r"(fence|membar)\b.*\.(async\b|sync_restrict|(global|shared).*tensormap|tensormap.*(global|shared))"
    ),
    "A scope on `mbarrier.check_layout`": r"mbarrier\.check_layout\.",
    "An `mx` kind or a scale type on an `mma` without `.block_scale`": r"mma\b(?!.*block_scale).*\.(kind::mx|ue\d)",
    "`.and` or `.xor` on a 4-bit `mma`": r"mma\b(?=.*\.(and|xor)\b).*\.[su]4\b",
    "`wmma` sums of a type that their shape lacks": r"wmma\.(load\.c|store\.d)\..*\.(f16|[fs]32)$",
}
"""ptxas lets some spellings of these kinds through, but the manual gives them no meaning. The table refuses them."""


def is_uncovered(spelling: str) -> bool:
    return any(re.match(pattern, spelling[:400]) for pattern in UNCOVERED.values())
