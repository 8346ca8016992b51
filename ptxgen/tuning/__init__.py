"""Timing work on a GPU, and finding the fastest parameters of any kernel."""

from ptxgen.runtime.timing import Times, measure
from ptxgen.tuning.kernels import autotune
from ptxgen.tuning.results import Candidate, Tuning

__all__ = ["Candidate", "Times", "Tuning", "autotune", "measure"]
