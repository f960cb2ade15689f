"""Finding the files that a path or a Hugging Face id stands for."""

import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jax_rwkv._extras import import_optional
from jax_rwkv.checkpoint._tensors import BadCheckpointError, some

INDEX_SUFFIX = ".index.json"
STANDARD_NAMES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
WEIGHT_SUFFIXES = (".pth", ".safetensors", ".pt", ".ckpt", ".bin")
HUB_SCHEME = "hf://"
HUB_ID = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?:/(?P<file>.+))?")


class Source(NamedTuple):
    """A local folder or a repository, and the file in it that was named, if one was."""

    list_names: Callable[[], list[str]]
    fetch: Callable[[str], Path]
    named: str | None

    def companion(self, name: str) -> Path | None:
        """A file that describes the model. One beside a named file may be another model's."""
        return self.fetch(name) if self.named is None and name in self.list_names() else None

    def weights(self) -> list[Path]:
        name = self.named or _choose(self.list_names())
        if not name.endswith(INDEX_SUFFIX):
            return [self.fetch(name)]
        shards = [(Path(name).parent / shard).as_posix() for shard in _shards(self.fetch(name))]
        if missing := set(shards) - set(self.list_names()):
            raise BadCheckpointError(f"{name} lists {some(missing)}, which is missing.")
        return list(map(self.fetch, shards))


def _choose(names: list[str]) -> str:
    for standard in STANDARD_NAMES:
        if standard in names:
            return standard
    candidates = [name for name in names if name.endswith(WEIGHT_SUFFIXES)]
    if not candidates:
        raise BadCheckpointError("it holds no .pth or .safetensors file.")
    if len(candidates) > 1:
        raise BadCheckpointError(
            f"it holds several checkpoints: {some(candidates)}. Add a / and the name of one."
        )
    return candidates[0]


def _shards(index: Path) -> list[str]:
    try:
        return sorted(set(map(str, json.loads(index.read_bytes())["weight_map"].values())))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BadCheckpointError(f"{index.name} has no readable weight_map ({error!r}).") from error


def _local(folder: Path, named: str | None) -> Source:
    def list_names() -> list[str]:
        return [p.name for p in folder.iterdir() if p.is_file() and not p.name.startswith(".")]

    return Source(list_names, folder.joinpath, named)


def _on_hub(repository: str, named: str | None) -> Source:
    hub = import_optional("huggingface_hub", "Loading from the Hugging Face Hub")

    def failure(error: Exception) -> OSError:
        return OSError(
            f"Cannot load {repository}: there is no such local folder, and the Hugging Face Hub "
            f"did not provide it. {type(error).__name__}: {error}"
        )

    @functools.cache
    def list_names() -> list[str]:
        try:
            return list(hub.list_repo_files(repository))
        except Exception as error:  # The classes of network errors differ between its versions.
            try:
                cached = hub.snapshot_download(repository, local_files_only=True, allow_patterns=[])
            except (OSError, ValueError):
                raise failure(error) from error
        files = (path for path in Path(cached).rglob("*") if path.is_file())
        return [path.relative_to(cached).as_posix() for path in files]

    def fetch(name: str) -> Path:
        try:
            return Path(hub.hf_hub_download(repository, name))
        except Exception as error:
            raise failure(error) from error

    return Source(list_names, fetch, named)


def _hub_id(source: str) -> re.Match[str] | None:
    match = HUB_ID.fullmatch(source.removeprefix(HUB_SCHEME))
    if match is None or source.startswith(HUB_SCHEME):
        return match
    # A mistyped path must not become a request.
    is_path = Path(match["owner"]).exists() or match["repository"].endswith(WEIGHT_SUFFIXES)
    return None if is_path else match


def locate(source: str | os.PathLike[str]) -> Source:
    if source == "":  # Path would take it for the current folder.
        raise FileNotFoundError("Cannot load a model: its name is empty.")
    path = Path(source).expanduser()
    if path.exists():
        return _local(path, None) if path.is_dir() else _local(path.parent, path.name)
    if isinstance(source, str) and (match := _hub_id(source)):
        return _on_hub(match["repository"], match["file"])
    raise FileNotFoundError(f"Cannot load {source}: there is no such file or folder.")
