"""Finding the line of the kernel's author behind a builder call."""

import os
import sys
from types import FrameType, TracebackType

from ptxgen.errors import Location

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_LIBRARY_KERNELS = _PACKAGE + "kernels" + os.sep


def _is_the_authors(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file.startswith(_PACKAGE):
        return file.startswith(_LIBRARY_KERNELS)
    return os.path.dirname(file) != _STANDARD_LIBRARY and not file.startswith(("<attrs", "<frozen"))


def caller() -> Location:
    frame = sys._getframe(1)
    while frame.f_back and not _is_the_authors(frame):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno)


def authors_traceback(traceback: TracebackType | None) -> tuple[TracebackType | None, Location | None]:
    """The traceback without our frames, and its innermost line."""
    kept = []
    while traceback:
        if _is_the_authors(traceback.tb_frame):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback, Location(kept[-1].tb_frame.f_code.co_filename, kept[-1].tb_lineno) if kept else None
