"""Language models that run on the library's kernels alone."""

from ptxgen.models.chat import Chat
from ptxgen.models.decoder import Decoder

__all__ = ["Chat", "Decoder"]
