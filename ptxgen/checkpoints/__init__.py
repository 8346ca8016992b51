"""Models on disk: reading their weights, plain or quantised, and writing them quantised."""

from ptxgen.checkpoints.conversion import quantize
from ptxgen.checkpoints.reading import Checkpoint

__all__ = ["Checkpoint", "quantize"]
