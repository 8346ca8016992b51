"""Tiles in global memory, shared memory and registers, and the copies and products between them."""

from ptxgen.tiles.accumulators import Accumulators
from ptxgen.tiles.atoms import MmaAtom
from ptxgen.tiles.copy import ThreadCopy, TiledCopy
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.mapped import MappedTensor
from ptxgen.tiles.mma import ThreadMma, TiledMma
from ptxgen.tiles.partition import Partition
from ptxgen.tiles.pipeline import Feed, Pipeline
from ptxgen.tiles.ring import ConsumerCursor, ProducerCursor, Ring, StageTile
from ptxgen.tiles.roles import Roles
from ptxgen.tiles.scales import BlockScales
from ptxgen.tiles.scheduler import Scheduler
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.tcgen05 import Tcgen05Mma, ThreadTcgen05
from ptxgen.tiles.tensor import GlobalTensor
from ptxgen.tiles.tensor_memory import TensorMemory, TensorMemoryTile
from ptxgen.tiles.tma_pipeline import TmaPipeline
from ptxgen.tiles.tma_store import TmaStore
from ptxgen.tiles.wgmma import ThreadWgmma, WarpgroupMma

__all__ = [
    "Accumulators",
    "BlockScales",
    "ConsumerCursor",
    "Feed",
    "Fragment",
    "GlobalTensor",
    "MappedTensor",
    "MmaAtom",
    "Partition",
    "Pipeline",
    "ProducerCursor",
    "Ring",
    "Roles",
    "Scheduler",
    "SharedLayout",
    "SharedTile",
    "StageTile",
    "Tcgen05Mma",
    "TensorMemory",
    "TensorMemoryTile",
    "ThreadCopy",
    "ThreadMma",
    "ThreadTcgen05",
    "ThreadWgmma",
    "TiledCopy",
    "TiledMma",
    "TmaPipeline",
    "TmaStore",
    "WarpgroupMma",
]
