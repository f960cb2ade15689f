"""Finding the files that a path or a Hugging Face id stands for."""

import functools
import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jax_rwkv._extras import import_optional
from jax_rwkv.checkpoint import _limits
from jax_rwkv.checkpoint._tensors import BadCheckpointError, some

INDEX_SUFFIX = ".index.json"
STANDARD_NAMES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
# A folder's file is taken from the first group that has any.
SUFFIX_GROUPS = (".pth", ".safetensors", ".pt", ".ckpt", ".bin"), (".st",), (".state",)
WEIGHT_SUFFIXES = tuple(itertools.chain(*SUFFIX_GROUPS))
HUB_SCHEME = "hf://"
HUB_ID = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?:/(?P<file>.+))?")


class Source(NamedTuple):
    """A local folder or a repository, and the file in it that was named, if one was."""

    label: str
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


Location = str | os.PathLike[str] | Source


def _choose(names: list[str]) -> str:
    for standard in STANDARD_NAMES:
        if standard in names:
            return standard
    groups = ([name for name in names if name.lower().endswith(group)] for group in SUFFIX_GROUPS)
    if not (candidates := next(filter(None, groups), None)):
        raise BadCheckpointError("it holds no .pth or .safetensors file.")
    if len(candidates) > 1:
        raise BadCheckpointError(
            f"it holds several checkpoints: {some(candidates)}. Add a / and the name of one."
        )
    return candidates[0]


def _shards(index: Path) -> list[str]:
    shards = _limits.read_json(index).get("weight_map")
    if not isinstance(shards, dict) or {type(name) for name in shards.values()} != {str}:
        raise BadCheckpointError(f"{index.name} has no readable weight_map, or an empty one.")
    _limits.check_names(shards)
    return sorted(set(shards.values()))


def _local(label: str, folder: Path, named: str | None) -> Source:
    def list_names() -> list[str]:
        return [p.name for p in folder.iterdir() if p.is_file() and not p.name.startswith(".")]

    return Source(label, list_names, folder.joinpath, named)


def _on_hub(label: str, repository: str, named: str | None, revision: str | None) -> Source:
    """The first file that is fetched fixes the commit, so that a push cannot mix two models."""
    hub = import_optional("huggingface_hub", "Loading from the Hugging Face Hub")
    commit = None

    def failure(error: Exception) -> OSError:
        return OSError(
            f"Cannot load {repository}: there is no such local folder, and the Hugging Face Hub "
            f"did not provide it{f' at the revision {revision}' if revision else ''}. "
            f"{type(error).__name__}: {error}"
        )

    @functools.cache
    def fetch(name: str) -> Path:
        nonlocal commit
        try:
            path = Path(hub.hf_hub_download(repository, name, revision=commit or revision))
        except Exception as error:  # The classes of network errors differ between its versions.
            raise failure(error) from error
        commit = path.parents[len(Path(name).parts) - 1].name  # The cache has a folder for each.
        return path

    def list_at(revision: str | None) -> list[str]:
        try:
            return list(hub.list_repo_files(repository, revision=revision))
        except Exception as error:
            try:
                cached = hub.snapshot_download(
                    repository, revision=revision, local_files_only=True, allow_patterns=[]
                )
            except (OSError, ValueError):
                raise failure(error) from error
        files = (path for path in Path(cached).rglob("*") if path.is_file())
        return [path.relative_to(cached).as_posix() for path in files]

    listed = functools.cache(list_at)
    return Source(label, lambda: listed(commit or revision), fetch, named)


def _hub_id(source: str) -> re.Match[str] | None:
    match = HUB_ID.fullmatch(source.removeprefix(HUB_SCHEME))
    if match is None or source.startswith(HUB_SCHEME):
        return match
    # A mistyped path must not become a request.
    is_path = Path(match["owner"]).exists() or match["repository"].endswith(WEIGHT_SUFFIXES)
    return None if is_path else match


def locate(source: Location, revision: str | None = None) -> Source:
    """Several loads from one result get their files from one commit."""
    if isinstance(source, Source):
        return source
    if source == "":  # Path would take it for the current folder.
        raise FileNotFoundError("Cannot load a model: its name is empty.")
    path, label = Path(source).expanduser(), os.fspath(source)
    if path.exists():
        if revision is not None:
            raise ValueError(f"Cannot load {label}: it is local, and only the Hub has revisions.")
        return _local(label, path, None) if path.is_dir() else _local(label, path.parent, path.name)
    if isinstance(source, str) and (match := _hub_id(source)):
        return _on_hub(label, match["repository"], match["file"], revision)
    raise FileNotFoundError(f"Cannot load {label}: there is no such file or folder.")
