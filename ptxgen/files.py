"""Reading text files in their common encodings, and writing files whole or not at all."""

import json
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

from ptxgen.errors import InputError

MAX_FILE_BYTES = 64 << 20


def clean_text(text: str) -> str:
    """Return the text without a byte order mark, and with every line ending as a line feed."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, errors: str = "strict") -> str:
    """Return a file's text, decoded as `decode_text` does."""
    return decode_text(read_bytes(path), path, errors)


def read_bytes(path: Path) -> bytes:
    """Return a file's bytes. A file that is unreadable or larger than `MAX_FILE_BYTES` raises `InputError`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise InputError(f"Cannot read {str(path)!r}: that is not a file name.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB for a file; split it.")
    return data


def decode_text(data: bytes, path: object, errors: str = "strict") -> str:
    """Return UTF-8 or UTF-16 bytes as clean text. `errors` is as in `bytes.decode`, and `path` names them in errors.

    PTX is read with "replace": ptxas allows any bytes in a comment, and the parser refuses them anywhere else.
    """
    try:
        return clean_text(data.decode(json.detect_encoding(data), errors))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not text (see byte {error.start}); save it as UTF-8.") from None


def write_files(contents: Mapping[Path, bytes]) -> list[Path]:
    """Write the files, and return the paths of those that changed.

    Each is written beside its destination first, so that a failure to write leaves all the old ones whole. A file that
    already has the right bytes is not touched, so that `make` sees no change.
    """
    staged: list[tuple[Path, Path]] = []
    written = []
    try:
        for path, data in contents.items():
            if _holds(path, data):
                continue
            written.append(path)
            if path.exists() and not path.is_file():
                path.write_bytes(data)  # A device or a pipe cannot be replaced; a folder fails here.
                continue
            final = path.resolve()  # Write through a symbolic link.
            final.parent.mkdir(parents=True, exist_ok=True)
            draft = final.with_name(f".{uuid.uuid4().hex}.tmp")
            staged.append((draft, final))
            draft.write_bytes(data)
            if final.exists():
                shutil.copymode(final, draft)
        for draft, path in staged:
            os.replace(draft, path)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        for draft, _ in staged:
            draft.unlink(missing_ok=True)
    return written


def _holds(path: Path, data: bytes) -> bool:
    try:
        return path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data
    except OSError:
        return False
