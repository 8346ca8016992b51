"""How Python spells the table: the name of each method, the keyword of each qualifier, and the defaults."""

import keyword
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from ptxgen.isa.table import instructions

# These have methods written by hand, or in the last line none.
_WITHOUT = re.compile(
    r"(bra|brx|call|ret|mov|selp|cvta|isspacep|mapa|getctarank"
    r"|wmma|alloca|stacksave|stackrestore|bar\.cta|barrier\.cta)(\.|$)"
)

_KEYWORDS = {
    "rounding": r"r[nzmp]i?|rna|rs|approx|full",
    "sem": r"weak|volatile|relaxed|acquire|release|acq_rel|sc",
    "scope": r"cta|cluster|gpu|sys|gl",
    "cache": r"ca|cg|cs|lu|cv|wb|wt|L1::(evict_\w+|no_allocate)",
    "evict": r"L2::evict_\w+",
    "prefetch": r"L2::\d+B",
    "level": r"L1|L2|L1::32B",
    "op": r"add|min|max|inc|dec|and|or|xor|cas|exch|popc",
    "test": r"(eq|ne|lt|le|gt|ge)u?|lo|ls|hi|hs|num|nan|(in)?finite|(nota)?number|(sub)?normal",
    "shape": r"m\d+n\d+k?\d*|\d+x\d+b(x2)?",
    "layout": r"row|col|layout::v\d",
    "space": r"global|shared|shared::cta|shared::cluster|const|local|param",
    "kind": r"kind::\w+",
    "scale_vec": r"scale_vec::\w+",
    "cta_group": r"cta_group::\d",
    "block": r"block\d+",
    "collector": r"collector::.*",
    "multicast": r"warpx.*",
    "acc": r"acc::\w+",
    "scale": r"shr7|shr15",
    "sync_restrict": r"sync_restrict::.*",
    "vec": r"v\d",
    "count": r"x\d+",
    "rank": r"\dd",
    "field": r"global_address|rank|\w+_dim|\w+_stride|elemtype|interleave_layout|swizzle_\w+|fill_mode",
    "mode": (
        r"clamp|wrap|f4e|b4e|rc8|ecl|ecr|rc16|up|down|bfly|idx|all|any|uni|ballot|launch_dependents|wait"
        r"|tile(::\w+)?|im2col.*|alias|async|\w+::generic|is_canceled|get_first_ctaid.*"
    ),
}
_FLAG_NAMES = {"2pi": "turns", "multicast::cluster::all": "multicast", "pack::16b": "pack", "unpack::16b": "unpack"}

UNSPOKEN = frozenset("sync block_scale bulk_group mbarrier::complete_tx::bytes mbarrier::arrive::one b1024".split())
"""The qualifiers that have no keyword, because a call never has to choose them."""
OPT_IN = frozenset("relu pzo xorsign abs mmio oob 2pi mbarrier_init ashift".split())
"""The qualifiers that a call must ask for even where a form requires them, because they change the result."""
PREFERRED = ("rn", "rzi", "cta_group::1")
"""The defaults among several choices: to nearest even, to an integer toward zero as in Python, and one block."""
SELECTOR_KEYWORDS = {"d": "dsel", "a": "asel", "b": "bsel"}
"""The keyword that gives the selector of each operand of a video instruction. `negate=` names operands to negate."""
INFERRED = ("vec", "count", "rank")
"""The keywords whose value follows from the length of a list of operands."""

# The rest is by instruction; a key is a regular expression for names.
_POSITIONAL = {
    r"shfl|vote|match|griddepcontrol|(fence|membar)\.proxy|clusterlaunchcontrol\.query_cancel": {0: "mode"},
    r"atom|red|redux|red\.async|cp\.reduce\..*|multimem\.(red|ld_reduce)|(bar|barrier)\.red": {0: "op"},
    r"setp?|testp|vset[24]?": {0: "test"},
    r"cvt|cvt\.pack": {0: "to"},
    r"mma.*|wgmma\.mma_async.*": {0: "shape"},
    r"tensormap\.replace": {0: "field"},
    r"ldmatrix": {1: "count"},
    r"tcgen05\.(st|cp)": {0: "shape"},
    r"tcgen05\.ld(\.red)?": {0: "shape", 2: "count"},
}
_TYPE_KEYWORDS = {
    r"cvt": ("to", "source"),
    r"cvt\.pack|set|v(add|sub|absdiff|min|max|avrg|shl|shr|mad)[24]?": ("to",),
    r"mma.*|wgmma\.mma_async.*": ("to", "types", "types", None, "scale_type"),
    r"ldmatrix|tcgen05\.cp": (None, "source"),
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    r".*": {"members": 0xFFFFFFFF},
    r"shfl": {"clamp": lambda qualifiers: 0 if "up" in qualifiers else 31},
    r"(bar|barrier)\.sync": {"barrier": 0},
    r"cp\.async": {"size": 16},
    r"applypriority|discard|fence\.proxy|tensormap\.cp_fenceproxy": {"size": 128},
    r"st\.bulk": {"value": 0},
    r"mma.*": {"select_a": (0, 0), "select_b": (0, 0), "selector": 0},
    r"wgmma.*": {"scale_d": True, "scale_a": 1, "scale_b": 1, "trans_a": 0, "trans_b": 0, "selector": 0},
}


def _entries(table: dict[str, Any], name: str) -> list[Any]:
    return [entry for pattern, entry in table.items() if re.fullmatch(pattern, name)]


def method_names() -> dict[str, str]:
    """Return the name of each method, with the name of its instruction."""
    names = {re.sub(r"\.|::", "_", name).lower(): name for name in instructions() if not _WITHOUT.match(name)}
    return {method + "_" * keyword.iskeyword(method): name for method, name in names.items()}


@cache
def option(word: str) -> tuple[str, Any]:
    """Return the keyword and the value that ask for a qualifier."""
    for name, pattern in _KEYWORDS.items():
        if re.fullmatch(pattern, word):
            value = word.removeprefix(f"{name}::")
            return name, int(re.sub(r"\D", "", value)) if name in (*INFERRED, "cta_group", "block") else value
    return _FLAG_NAMES.get(word, word.lower()), True


@cache
def positional(name: str) -> dict[int, str]:
    """Return the keywords of an instruction that are passed by position, by their place among the arguments."""
    return next(iter(_entries(_POSITIONAL, name)), {})


@cache
def type_keywords(name: str) -> Sequence[str | None]:
    """Return the keyword for each type of a spelling. Most have none, since the operands give the types."""
    return next(iter(_entries(_TYPE_KEYWORDS, name)), ())


@cache
def defaults(name: str) -> dict[str, Any | Callable[[Sequence[str]], Any]]:
    return {operand: value for entry in _entries(_DEFAULTS, name) for operand, value in entry.items()}


def accumulates(name: str) -> bool:
    """Return whether an instruction reads its result too, which is therefore passed in as variables."""
    return name.startswith("wgmma.mma_async")


def always(name: str) -> tuple[str, ...]:
    """Return the qualifiers that the PTX manual requires of an instruction though ptxas does not."""
    return ("aligned",) if name.startswith("wgmma") else ()
