"""The features that set targets apart."""

from ptxgen.isa.table import exists_on
from ptxgen.isa.targets import Target

_MMA = "mma.sync.aligned"

# A spelling that stands for each feature.
FEATURES = {
    "`ldmatrix`, `mma` on f16 and int8": "ldmatrix.sync.aligned.m8n8.x4.shared.b16",
    "`mma` on bf16 and tf32": f"{_MMA}.m16n8k16.row.col.f32.bf16.bf16.f32",
    "Sparse `mma`": "mma.sp.sync.aligned.m16n8k32.row.col.f32.f16.f16.f32",
    "`cp.async`, mbarriers, `redux`": "cp.async.commit_group",
    "fp8 `cvt`": "cvt.rn.satfinite.e4m3x2.f32",
    "fp8 `mma`": f"{_MMA}.m16n8k32.row.col.f32.e4m3.e4m3.f32",
    "bf16 `add`, `mul` and `setp`": "add.bf16x2",
    "Clusters, `stmatrix`, `griddepcontrol`": "barrier.cluster.arrive",
    "Bulk and tensor copies, `elect`": "cp.async.bulk.commit_group",
    "`wgmma`": "wgmma.fence.sync.aligned",
    "`setmaxnreg`": "setmaxnreg.inc.sync.aligned.u32",
    "f32x2 arithmetic": "fma.rn.f32x2",
    "32-byte `ld` and `st`": "ld.global.v8.f32",
    "fp6, fp4 and ue8m0 `cvt`": "cvt.rn.satfinite.e2m1x2.f32",
    "Narrow `cvt` from bf16x2": "cvt.rn.satfinite.e2m1x2.bf16x2",
    "Narrow `cvt` to bf16x2": "cvt.rn.bf16x2.e2m1x2",
    "Stochastic `cvt`": "cvt.rs.satfinite.e2m1x4.f32",
    "`ldmatrix` that unpacks": "ldmatrix.sync.aligned.m8n16.x4.shared.b8x16.b4x16_p64",
    "`tcgen05`": "tcgen05.wait::ld.sync.aligned",
    "fp6 and fp4 `mma`": f"{_MMA}.m16n8k32.row.col.kind::f8f6f4.f32.e2m1.e2m1.f32",
    "Block-scaled `mma`": f"{_MMA}.m16n8k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0",
    "Sparse block-scaled fp4 `mma`": (
        "mma.sp::ordered_metadata.sync.aligned.m16n8k128.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0"
    ),
}


def features_of(target: Target) -> list[str]:
    return [name for name, spelling in FEATURES.items() if exists_on(spelling, target)]
