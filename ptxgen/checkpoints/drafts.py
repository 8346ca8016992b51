"""Writing a folder whole or not at all.

The files go into a hidden draft, which its writer keeps locked. A draft that nobody has locked is that of a killed
run, and the next run in the same place removes it.
"""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ptxgen.errors import InputError

_PREFIX = ".ptxgen-draft-"
_ANY_DRAFT = _PREFIX + "[0-9a-f]" * 32


def _lock(draft: Path) -> FileLock:
    return FileLock(draft / "lock", timeout=0)


def _remove_abandoned(place: Path) -> None:
    for draft in place.glob(_ANY_DRAFT):
        if not draft.is_symlink():
            with suppress(OSError):  # Among them the lock's timeout: that draft is being written.
                with _lock(draft):
                    pass
                shutil.rmtree(draft)


def _taken(output: object) -> InputError:
    return InputError(f"{output} exists and is not an empty folder; nothing is overwritten, so choose a new one.")


def free_folder(output: str | os.PathLike[str]) -> Path:
    """Return the absolute path of `output`, which must be new or an empty folder."""
    try:
        folder = Path(output).expanduser().resolve()
        for place in filter(Path.is_dir, (folder, folder.parent)):
            _remove_abandoned(place)
        taken = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot write {output}: {error}.") from None
    if taken:
        raise _taken(output)
    return folder


@contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """Give a place for the files that become `folder`'s if the block ends well.

    A folder that exists is filled and never replaced, since it may be a mount point or some shell's current folder.
    """
    draft = (folder if folder.is_dir() else folder.parent) / f"{_PREFIX}{uuid.uuid4().hex}"
    try:
        with _lock(draft):
            (files := draft / "files").mkdir(parents=True)
            yield files
            if not folder.exists():
                files.rename(folder)
            elif set(folder.iterdir()) - {draft}:
                raise _taken(folder)
            else:  # The weights go last, so that the folder is no model until it is whole.
                for path in sorted(files.iterdir(), key=lambda path: path.suffix == ".safetensors"):
                    path.rename(folder / path.name)
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
