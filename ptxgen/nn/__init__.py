"""Quantised layers for PyTorch, and the ways to put them into a model. This package alone needs torch to import."""

from ptxgen.nn.experts import Experts
from ptxgen.nn.linear import Linear
from ptxgen.nn.loading import from_pretrained
from ptxgen.nn.swapping import quantize_

__all__ = ["Experts", "Linear", "from_pretrained", "quantize_"]
