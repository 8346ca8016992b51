"""Barriers, fences and warp collectives."""

from collections.abc import Iterator

from ptxgen.isa.forms import Family, Form
from ptxgen.isa.needs import AMPERE, BLACKWELL, HOPPER, RUBIN, only, since
from ptxgen.isa.rows.words import COMPLETE_TX, SCOPE, SHARED

_ID = "barrier:u32(0..15)"
_THREADS = "threads:u32(32..1024..32)"
_MBARRIER = "mbarrier:[S]/8"
_COUNT = "count:u32(1..1048575)"
_BYTES = "bytes:u32(0..1048575)"
_TRANSACTIONS = since("8.0", 90)
_RESTRICTED = since("8.6", 90)
_REMOTE = (".shared::cluster", "[.shared::cluster].multicast::cluster::32b")
_BLOCKS = "blocks:u32?multicast::cluster::32b"


def _barriers(name: str, aligned: str) -> Iterator[Form]:
    yield Form(f"{name}[.cta].sync {aligned}", f"{_ID}, {_THREADS}?")
    yield Form(f"{name}[.cta].arrive {aligned}", f"{_ID}, {_THREADS}")
    yield Form(f"{name}[.cta].red .popc{aligned}.u32", f"d:u32 = {_ID}, {_THREADS}?, c:pred")
    yield Form(f"{name}[.cta].red .and|or{aligned}.pred", f"d:pred = {_ID}, {_THREADS}?, c:pred")


def _arrivals(ordering: str) -> Iterator[Form]:
    name = "mbarrier.arrive|arrive_drop"
    for space, state in ((f"[.{SHARED}]", "u64"), *((space, "_") for space in _REMOTE)):
        yield Form(f"{name} {ordering}{space}.b64", f"state:{state} = {_MBARRIER}, {_COUNT}?, {_BLOCKS}", AMPERE)
        yield Form(
            f"{name}.expect_tx {ordering}{space}.b64",
            f"state:{state} = {_MBARRIER}, {_BYTES}, {_BLOCKS}",
            _TRANSACTIONS,
        )


FAMILIES = (
    Family(
        "Block barriers",
        "Wait for the whole block, or for `threads` of it; `arrive` does not wait, and `red` also reduces `c`. "
        "`bar` is `barrier` with `.aligned`: the whole warp runs the same instruction.",
        *_barriers("bar", ""),
        *_barriers("barrier", "[.aligned]"),
        also={f"{a}.cta.{b}": since("7.8") for a in ("bar", "barrier") for b in ("sync", "arrive", "red")},
    ),
    Family("Warp barrier", "Wait for the lanes in `members`.", Form("bar.warp.sync", "members:u32")),
    Family(
        "Cluster barrier",
        "Arrive at the cluster's barrier, and later wait for all its threads.",
        Form("barrier.cluster.arrive [.release|relaxed][.aligned]", "", HOPPER),
        Form("barrier.cluster.wait [.acquire][.aligned]", "", HOPPER),
        also=dict.fromkeys(["release", "relaxed", "acquire"], since("8.0")),
    ),
    Family(
        "Fences",
        "Order this thread's memory accesses, as the threads of a scope see them.",
        Form(f"fence [.sc|acq_rel|acquire|release].{SCOPE}", also=dict.fromkeys(["acquire", "release"], _RESTRICTED)),
        Form("fence .acquire.sync_restrict::shared::cluster.cluster", "", _RESTRICTED),
        Form("fence .release.sync_restrict::shared::cta.cluster", "", _RESTRICTED),
        Form("fence .mbarrier_init.release.cluster", "", _TRANSACTIONS),
        Form("fence .alias.sync_restrict::read.release.sys", "", since("9.5", 90)),
        Form("membar .cta|gl|sys"),
    ),
    Family(
        "Proxy fences",
        "Order accesses that take different paths to memory, such as a store and a bulk copy.",
        Form("fence|membar.proxy .alias", "", since("7.5")),
        Form("fence.proxy .alias.acquire|release.sys", "", since("9.4", 90)),
        Form("fence.proxy .async[.global|shared::cta|shared::cluster]", "", _TRANSACTIONS),
        Form(f"fence.proxy .tensormap::generic.release.{SCOPE}", "", since("8.3", 90)),
        Form(f"fence.proxy .tensormap::generic.acquire.{SCOPE}", "a:[generic], size:#u32(128)", since("8.3", 90)),
        Form("fence.proxy .async::generic.acquire.sync_restrict::shared::cluster.cluster", "", _RESTRICTED),
        Form("fence.proxy .async::generic.release.sync_restrict::shared::cta.cluster", "", _RESTRICTED),
        Form(
            "fence.proxy .async::generic.release.sync_restrict::shared::cluster::read.cta|cluster", "", since("9.4", 90)
        ),
    ),
    Family(
        "mbarrier setup",
        "An mbarrier is 8 bytes of shared memory. A phase ends when `count` arrivals and all expected bytes are in.",
        Form(f"mbarrier.init [.layout::v0|layout::v1][.{SHARED}].b64", f"{_MBARRIER}, {_COUNT}", AMPERE),
        Form(f"mbarrier.inval [.{SHARED}].b64", _MBARRIER, AMPERE),
        Form(f"mbarrier.check_layout .layout::v0|layout::v1[.{SHARED}].b64", f"p:pred = {_MBARRIER}", AMPERE),
        Form("mbarrier.pending_count [.layout::v0].b64", "count:u32 = state:u64", AMPERE),
        also=dict.fromkeys(["layout::v0", "layout::v1"], since("9.3", 90)),
    ),
    Family(
        "mbarrier arrivals",
        "Arrive, and with `.expect_tx` first expect `bytes` more. `arrive_drop` also leaves the later phases.",
        *_arrivals(""),
        *_arrivals(".release|relaxed.cta|cluster"),
        *(
            Form(
                f"mbarrier.arrive|arrive_drop.noComplete {ordering}[.{SHARED}].b64",
                f"state:u64 = {_MBARRIER}, {_COUNT}",
                AMPERE,
            )
            for ordering in ("", ".release.cta")
        ),
        *(
            Form(
                f"mbarrier.expect_tx|complete_tx {ordering}{space}.b64",
                f"{_MBARRIER}, {_BYTES}, {_BLOCKS}",
                _TRANSACTIONS,
            )
            for ordering in ("", ".relaxed.cta|cluster")
            for space in (f"[.{SHARED}]", *_REMOTE)
        ),
        also={
            "count": HOPPER,
            "release": since("8.0"),
            **{f"mbarrier.{a}{b} relaxed": _RESTRICTED for a in ("arrive", "arrive_drop") for b in ("", ".expect_tx")},
            "shared::cluster": _TRANSACTIONS,
            "multicast::cluster::32b": RUBIN,
        },
    ),
    Family(
        "mbarrier waits",
        "Test whether a phase has ended. It is named by an arrival's `state`, or by its parity. `try_wait` may sleep"
        " first.",
        *(
            Form(f"mbarrier.{name}{parity} {ordering}[.{SHARED}].b64", f"done:pred = {_MBARRIER}, {phase}{tail}", needs)
            for name, tail, needs in (("test_wait", "", AMPERE), ("try_wait", ", nanoseconds:u32?", HOPPER))
            for parity, phase in (("", "state:u64"), (".parity", "phase:u32(0..1)"))
            for ordering in ("", ".acquire|relaxed.cta|cluster")
        ),
        also={"mbarrier.test_wait.parity": since("7.1"), "acquire": since("8.0"), "relaxed": _RESTRICTED},
    ),
    Family(
        "Shuffles",
        "Read `a` as another lane holds it. `clamp` bounds the lane, and its bits 8 to 12 cut the warp in segments; "
        "the predicate tells whether the lane was in range.",
        Form("shfl .sync.up|down|bfly|idx.b32", "d:T|pred? = a:T, lane:b32, clamp:b32, members:u32"),
    ),
    Family(
        "Votes",
        "Reduce a predicate across lanes, or find the lanes that hold the same value.",
        Form("vote .sync.all|any|uni.pred", "d:pred = a:pred, members:u32"),
        Form("vote .sync.ballot.b32", "d:u32 = a:pred, members:u32"),
        Form("match .any.sync.b32|b64", "d:u32 = a:T, members:u32"),
        Form("match .all.sync.b32|b64", "d:u32|pred? = a:T, members:u32"),
        Form("activemask .b32", "d:u32 ="),
    ),
    Family(
        "Warp reductions",
        "Every lane in `members` gets the reduction of their values.",
        Form("redux .sync.add|min|max.u32|s32", "d:T = a:T, members:u32", AMPERE),
        Form("redux .sync.and|or|xor.b32", "d:T = a:T, members:u32", AMPERE),
        Form("redux .sync.min|max[.abs][.NaN].f32", "d:T = a:T, members:u32", only("8.6", "100f")),
    ),
    Family(
        "elect",
        "Pick one lane of `members`: give its number, and a predicate that holds only in that lane.",
        Form("elect .sync", "d:u32|pred = members:u32", _TRANSACTIONS),
    ),
    Family(
        "Cluster launch control",
        "Take over a cluster that has not started yet, and read which one it was.",
        Form(
            f"clusterlaunchcontrol.try_cancel.async [.shared::cta].{COMPLETE_TX}[.multicast::cluster::all].b128",
            f"response:[S]/16, {_MBARRIER}",
            since("8.6", 100),
            {"multicast::cluster::all": BLACKWELL},
        ),
        *(
            Form(f"clusterlaunchcontrol.query_cancel .{query}.b128", f"d:{result} = response:b128", since("8.6", 100))
            for query, result in (
                ("is_canceled.pred", "pred"),
                ("get_first_ctaid.v4.b32", "u32*4"),
                ("get_first_ctaid::x|get_first_ctaid::y|get_first_ctaid::z.b32", "u32"),
            )
        ),
    ),
)
