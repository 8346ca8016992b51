"""The special registers."""

from typing import NamedTuple

from ptxgen.isa.needs import EVERYWHERE, HOPPER, Needs, since
from ptxgen.isa.types import Type, pred, u32, u64


class Special(NamedTuple):
    type: Type
    needs: Needs


def _axes(names: str) -> str:
    return " ".join(f"{name}.{axis}" for name in names.split() for axis in "xyzw")


ROWS: list[tuple[str, Type, Needs]] = [
    (_axes("tid ntid ctaid nctaid"), u32, EVERYWHERE),
    ("laneid warpid nwarpid smid nsmid lanemask_eq lanemask_le lanemask_lt lanemask_ge lanemask_gt", u32, EVERYWHERE),
    ("clock clock_hi globaltimer_lo globaltimer_hi total_smem_size dynamic_smem_size", u32, EVERYWHERE),
    ("clock64 globaltimer gridid", u64, EVERYWHERE),
    (" ".join([*(f"envreg{i}" for i in range(32)), *(f"pm{i}" for i in range(8))]), u32, EVERYWHERE),
    (" ".join(f"pm{i}_64" for i in range(8)), u64, EVERYWHERE),
    (" ".join(f"reserved_smem_offset_{end}" for end in ("begin", "end", "cap", "0", "1")), u32, since("7.6", 80)),
    (_axes("clusterid nclusterid cluster_ctaid cluster_nctaid") + " cluster_ctarank cluster_nctarank", u32, HOPPER),
    ("is_explicit_cluster", pred, HOPPER),
    ("current_graph_exec", u64, since("8.0")),
    ("aggr_smem_size", u32, since("8.1", 90)),
    ("perctamemoryoffset", u64, since("9.4", 80)),
    ("perctamemorysize", u32, since("9.4", 80)),
    ("locality_domain_id locality_domain_supplemental_sm", u32, since("9.5", 100)),
]

SPECIAL_REGISTERS = {"WARP_SZ": Special(u32, EVERYWHERE)} | {
    f"%{name}": Special(type_, needs) for names, type_, needs in ROWS for name in names.split()
}
