"""Finding a model's files: one safetensors file, a folder, or a name on the Hugging Face hub."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from attrs import frozen

from ptxgen.checkpoints.container import Stored, read_header
from ptxgen.errors import InputError
from ptxgen.records import reading

CONFIG, INDEX = "config.json", "model.safetensors.index.json"

_COMPANIONS = ".json", ".txt", ".model", ".jinja", ".tiktoken", ".py"
"""The endings of the configuration's and the tokeniser's files."""


@frozen
class Model:
    """A model's tensors by name, its `config.json`, and the files beside them, such as its tokeniser's."""

    tensors: dict[str, Stored]
    config: dict[str, Any]
    companions: list[Path]

    @classmethod
    def find(cls, model: str | os.PathLike[str]) -> "Model":
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"A model is a path or a hub name, not a {type(model).__name__}.")
        path = Path(os.path.expanduser(model))
        if not os.fspath(model) or not os.path.exists(path):
            path = _download(os.fspath(model))
        if not path.is_dir():
            return cls(read_header(path), {}, [])
        tensors: dict[str, Stored] = {}
        shards, listed = _shards(path)
        for shard in shards:
            found = read_header(shard)
            if twice := tensors.keys() & found.keys():
                raise InputError(
                    f"{min(twice)} is in both {tensors[min(twice)].path} and {shard}; keep one of the files."
                )
            tensors |= found
        if missing := listed - tensors.keys():
            raise InputError(f"{path / INDEX} lists {min(missing)}, which no shard holds; download the model again.")
        others = (each for each in sorted(path.iterdir()) if each.is_file() and not each.name.endswith(".index.json"))
        companions = [
            each for each in others if each.suffix in _COMPANIONS or each.name.startswith(("LICENSE", "NOTICE"))
        ]
        return cls(tensors, read_json(path / CONFIG) if (path / CONFIG).exists() else {}, companions)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path, "JSON") as document:
        if not isinstance(document, dict):
            raise InputError(f"This must hold a JSON object, not {json.dumps(document)[:20]}.")
        return document


def _shards(folder: Path) -> tuple[list[Path], set[str]]:
    """Return a folder's files of weights, and the tensors that its index lists.

    As in `transformers`, `model.safetensors` comes before an index, which may be left from an earlier save.
    """
    if (whole := folder / "model.safetensors").exists():
        return [whole], set()
    if (folder / INDEX).exists():
        files = read_json(folder / INDEX).get("weight_map")
        if not files or not isinstance(files, dict) or not all(map(_is_file_name, files.values())):
            raise InputError(f'{folder / INDEX} must have a "weight_map" from tensors to files in its own folder.')
        return [folder / name for name in sorted(set(files.values()))], set(files)
    if not (shards := sorted(folder.glob("[!.]*.safetensors"))):
        raise InputError(f"{folder} has no .safetensors file; save the model with safe_serialization.")
    require_all_shards(shards)
    return shards, set()


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and len(name.encode()) < 256 and Path(name).name == name


def require_all_shards(paths: Iterable[Path]) -> None:
    """Refuse files named like `model-00001-of-00002.safetensors` unless the rest of their set is among them."""
    sets: dict[tuple[str, int], dict[int, Path]] = {}
    for path in paths:
        if found := re.fullmatch(r"(.*?)(\d+)-of-(\d+)\.safetensors", path.name):
            sets.setdefault((found[1], int(found[3])), {})[int(found[2])] = path
    for (_, count), shards in sets.items():
        if len(shards) < count:
            raise InputError(
                f"{min(shards.values())} is one of {count} shards, and only {len(shards)} of them are here; "
                "give a folder that has them all."
            )


def _download(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or name.endswith(".safetensors"):
        raise InputError(f"There is no file or folder {name!r}.")
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise InputError(f"There is no folder {name}; to look on the hub, install ptxgen's `models` extra.") from None
    wanted = ["model*.safetensors", "LICENSE*", "NOTICE*", *(f"*{ending}" for ending in _COMPANIONS)]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except Exception as error:  # The hub's client has no one base class for its own and the network's.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(f"{name} is no file or folder, and the hub did not give it: {reason}") from None
