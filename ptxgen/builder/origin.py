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
    """The lines of each file by its name, or None for a file of ptxgen or of the standard library."""

    def __missing__(self, file: str) -> _Lines | None:
        if file.startswith(_PACKAGE):
            is_the_authors = file.startswith(_LIBRARY_KERNELS)
        else:
            is_the_authors = os.path.dirname(file) != _STANDARD_LIBRARY and not file.startswith(("<attrs", "<frozen"))
        return self.setdefault(file, _Lines(file) if is_the_authors else None)


_FILES = _Files()


def authors_frame(frame: FrameType) -> FrameType:
    """Return the innermost frame, from `frame` outward, that runs the kernel author's code."""
    while _FILES[frame.f_code.co_filename] is None and (outer := frame.f_back):
        frame = outer
    return frame


def caller(ours: int = 2) -> Location:
    """Return the author's line behind a call. The innermost `ours` frames are skipped unseen, which is much cheaper."""
    frame = sys._getframe(ours)
    while (lines := _FILES[frame.f_code.co_filename]) is None:
        if (outer := frame.f_back) is None:  # In a worker thread, no frame may be the author's.
            return Location(frame.f_code.co_filename, frame.f_lineno)
        frame = outer
    return lines[frame.f_lineno]


def authors_traceback(traceback: TracebackType | None) -> tuple[TracebackType | None, Location | None]:
    """Return a traceback without ptxgen's own frames, and the innermost line that is left."""
    kept = []
    while traceback:
        if _FILES[traceback.tb_frame.f_code.co_filename] is not None:
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback, Location(kept[-1].tb_frame.f_code.co_filename, kept[-1].tb_lineno) if kept else None
