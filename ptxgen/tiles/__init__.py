"""Tiles in global memory, shared memory and registers, and the copies and products between them."""

from ptxgen.tiles.atoms import MmaAtom
from ptxgen.tiles.copy import ThreadCopy, TiledCopy
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.mma import ThreadMma, TiledMma
from ptxgen.tiles.partition import Partition
from ptxgen.tiles.pipeline import Feed, Pipeline
from ptxgen.tiles.scales import BlockScales
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.tensor import GlobalTensor
from ptxgen.tiles.tma_pipeline import TmaPipeline

__all__ = [
    "BlockScales",
    "Feed",
    "Fragment",
    "GlobalTensor",
    "MmaAtom",
    "Partition",
    "Pipeline",
    "SharedLayout",
    "SharedTile",
    "ThreadCopy",
    "ThreadMma",
    "TiledCopy",
    "TiledMma",
    "TmaPipeline",
]
