"""Finding the line of the kernel's author behind a builder call."""

import os
import sys
from types import FrameType, TracebackType

from ptxgen.errors import Location

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_LIBRARY_KERNELS = _PACKAGE + "kernels" + os.sep


class _Lines(dict[int, Location]):
    """The lines of one file. Instructions share them, which spares the garbage collector."""

    def __init__(self, file: str) -> None:
        self._file = file

    def __missing__(self, line: int) -> Location:
        return self.setdefault(line, Location(self._file, line))


class _Files(dict[str, _Lines | None]):
    """None marks a file that is not the author's."""

    def __missing__(self, file: str) -> _Lines | None:
        if file.startswith(_PACKAGE):
            is_the_authors = file.startswith(_LIBRARY_KERNELS)
        else:
            is_the_authors = os.path.dirname(file) != _STANDARD_LIBRARY and not file.startswith(("<attrs", "<frozen"))
        return self.setdefault(file, _Lines(file) if is_the_authors else None)


_FILES = _Files()


def authors_frame(frame: FrameType) -> FrameType:
    """The first of the author's frames from `frame` outward."""
    while _FILES[frame.f_code.co_filename] is None and (outer := frame.f_back):
        frame = outer
    return frame


def caller(ours: int = 2) -> Location:
    """The innermost `ours` frames are known to be ours. Passing them over is much cheaper than looking at them."""
    frame = sys._getframe(ours)
    while (lines := _FILES[frame.f_code.co_filename]) is None:
        if (outer := frame.f_back) is None:  # In a worker thread, no frame may be the author's.
            return Location(frame.f_code.co_filename, frame.f_lineno)
        frame = outer
    return lines[frame.f_lineno]


def authors_traceback(traceback: TracebackType | None) -> tuple[TracebackType | None, Location | None]:
    """The traceback without our frames, and its innermost line."""
    kept = []
    while traceback:
        if _FILES[traceback.tb_frame.f_code.co_filename] is not None:
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback, Location(kept[-1].tb_frame.f_code.co_filename, kept[-1].tb_lineno) if kept else None
