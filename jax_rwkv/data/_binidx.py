"""Tokens on disk. NAME.bin and NAME.idx are RWKV-LM's; NAME.meta and NAME.mask are ours.

.bin   the tokens; each document ends with 0
.idx   a header, then i32[n] lengths, i64[n] byte offsets and i64[n + 1] document starts
.meta  JSON: its version, the tokenizer, checksums
.mask  only with chats: a byte for each token, TEXT, PROMPT or ANSWER
"""

import json
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jax_rwkv.data._mapped import MappedFile
from jax_rwkv.data._streams import refuse_lfs_pointer

SUFFIXES = ".bin", ".mask", ".meta", ".idx"  # In the order of writing: the index makes it whole.
META_VERSION = 1
TEXT, PROMPT, ANSWER = range(3)
HEADER = struct.Struct("<9sQBQQ")  # Magic, version, dtype, items, document starts.
MAGIC = b"MMIDIDX\0\0"
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LONGEST_ITEM = 2**31 - 1
# Items or tokens handled at once, and how many such blocks are sampled. Stored checksums, in .meta
# and in runs' checkpoints, depend on both.
BLOCK, SAMPLED_BLOCKS = 2**18, 32


def part(name: Path, suffix: str) -> Path:
    return name.with_name(name.name + suffix)


def is_part(path: Path) -> bool:
    return path.suffix in SUFFIXES and all(path.with_suffix(s).is_file() for s in (".bin", ".idx"))


def name_of(path: Path) -> Path | None:
    """NAME, if `path` is NAME, one of its files, or a folder that holds nothing else."""
    if path.is_dir():
        paths = [inner for inner in path.iterdir() if not inner.name.startswith(".")]
        if len({inner.stem for inner in paths}) != 1 or not all(map(is_part, paths)):
            return None
        path = paths[0]
    elif not path.exists():
        path = part(path, ".bin")
    return path.with_suffix("") if is_part(path) else None


def read_meta(name: Path) -> dict[str, Any] | None:
    if not (path := part(name, ".meta")).exists():
        return None
    try:
        meta = dict(json.loads(path.read_bytes()))
        version = meta["version"]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"{path} is damaged. Run `jax-rwkv prepare` again.") from error
    if version != META_VERSION:
        raise ValueError(f"{path} has version {version!r:.20}; this release reads {META_VERSION}.")
    if not meta.keys() >= {"tokenizer", "probe", "sample", "checksum", "has_chats"}:
        raise ValueError(f"{path} is damaged. Run `jax-rwkv prepare` again.")
    return meta


class TokenFile:
    """Maps NAME's files, having checked that they fit together."""

    def __init__(self, name: Path, has_chats: bool = False) -> None:
        self._name, self._files = name, list[MappedFile]()
        self._read_index()
        self.meta = read_meta(name)
        self.mask: np.ndarray | None = None
        if has_chats or (self.meta and self.meta["has_chats"]):
            if not part(name, ".mask").exists():
                raise ValueError(f"{name}.mask is missing: it marks the answers in {name}.bin.")
            self.mask = self._map(".mask").array(np.uint8)
            if len(self.mask) != len(self.tokens):
                raise ValueError(f"{name}.mask is cut short, or belongs to other data.")
        self.sample_checksum, self.sampled_range = self._sample(self._check_offsets())
        if self.meta and self.meta["sample"] != self.sample_checksum:
            raise ValueError(
                f"{name}.bin has changed since {name}.meta was written. If another program made "
                "it, remove the .meta file; otherwise run `jax-rwkv prepare` again."
            )

    def _map(self, suffix: str) -> MappedFile:
        refuse_lfs_pointer(part(self._name, suffix))
        with open(part(self._name, suffix), "rb") as file:
            self._files.append(MappedFile(file))
        return self._files[-1]

    def _read_index(self) -> None:
        index, data, name = self._map(".idx"), self._map(".bin"), self._name
        header = index.array(np.uint8)[: HEADER.size].tobytes().ljust(HEADER.size, b"\0")
        magic, version, code, count, _ = HEADER.unpack(header)
        if (magic, version) != (MAGIC, 1):
            raise ValueError(f"{name}.idx is not a binidx index of version 1.")
        if code not in DTYPES:
            raise ValueError(f"{name}.idx gives the dtype code {code}, which is no integer's.")
        if index.size < HEADER.size + 12 * count:
            raise ValueError(f"{name}.idx is cut short: it should list {count:,} documents.")
        self._lengths = index.array("<i4", count, HEADER.size)
        self._offsets = index.array("<i8", count, HEADER.size + 4 * count)
        dtype = np.dtype(DTYPES[code])
        size = int(self._offsets[-1]) + int(self._lengths[-1]) * dtype.itemsize if count else 0
        if size != data.size:
            raise ValueError(f"{name}.bin has {data.size:,} bytes, but its index says {size:,}.")
        if not size:
            raise ValueError(f"{name}.bin is empty.")
        self.tokens, self.num_items = data.array(dtype, size // dtype.itemsize), int(count)

    def _check_offsets(self) -> int:
        """Returns the checksum of the lengths."""
        checksum, done = 0, 0
        for first in range(0, self.num_items, BLOCK):
            lengths = self._lengths[first : first + BLOCK]
            sizes = lengths.astype(np.int64) * self.tokens.itemsize
            ends = done + np.cumsum(sizes)
            if lengths.min() < 0 or (self._offsets[first : first + BLOCK] != ends - sizes).any():
                raise ValueError(f"{self._name}.idx is damaged: its documents do not join up.")
            checksum, done = zlib.crc32(lengths.data, checksum), int(ends[-1])
            self.release()
        return checksum

    def _sample(self, checksum: int) -> tuple[int, tuple[int, int]]:
        """A checksum and the range of ids, from blocks spread over a file of any size."""
        stride = max(BLOCK, len(self.tokens) // SAMPLED_BLOCKS)
        extremes = []
        for first in range(0, len(self.tokens), stride):
            block = self.tokens[first : first + BLOCK]
            checksum = zlib.crc32(block.data, checksum)
            if self.mask is not None:
                checksum = zlib.crc32(self.mask[first : first + BLOCK].data, checksum)
            extremes += [int(block.min()), int(block.max())]
            self.release()
        return checksum, (min(extremes), max(extremes))

    def checksum(self) -> int:
        """Reads everything."""
        checksum = 0
        for array in [self.tokens] if self.mask is None else [self.tokens, self.mask]:
            for first in range(0, len(array), BLOCK):
                checksum = zlib.crc32(array[first : first + BLOCK].data, checksum)
                self.release()
        return checksum

    def start_of(self, item: int) -> int:
        return int(self._offsets[item]) // self.tokens.itemsize

    def extents(self, items: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the items start and stop among the tokens."""
        starts = self._offsets[items] // self.tokens.itemsize
        return starts, starts + self._lengths[items]

    def release(self) -> None:
        for file in self._files:
            file.release()


class Writer:
    """Takes a stream of tokens, in constant memory. NAME's files must not exist yet."""

    def __init__(self, name: Path, vocab_size: int) -> None:
        self._name, self._code = name, 8 if vocab_size <= 2**16 else 4
        self.dtype = np.dtype(DTYPES[self._code])
        self._count = self._last_end = 0
        self._has_chats = False
        part(name, ".idx").write_bytes(bytes(HEADER.size))

    def write(self, tokens: np.ndarray, kinds: np.ndarray, ends: np.ndarray) -> None:
        """`ends` has, for each document that ends in `tokens`, the place after its last."""
        self._append(".bin", tokens)
        if not self._has_chats and kinds.any():
            self._has_chats = True
            with open(part(self._name, ".mask"), "wb") as file:
                file.truncate(self._count)  # All before the first chat is TEXT.
        if self._has_chats:
            self._append(".mask", kinds)
        ends = self._count + ends
        self._count += len(tokens)
        # An item's length has 31 bits, so a longer text goes on in the next.
        if (ends[0] if len(ends) else self._count) - self._last_end > LONGEST_ITEM:
            ends = np.append(self._last_end + LONGEST_ITEM, ends)
        if len(ends):
            self._append(".idx", np.diff(ends, prepend=self._last_end).astype("<i4"))
            self._last_end = int(ends[-1])

    def _append(self, suffix: str, values: np.ndarray) -> None:
        path = part(self._name, suffix)
        try:
            with open(path, "ab") as file:
                file.write(values.data)
        except OSError as error:  # A full disk's error names no file.
            raise OSError(f"Cannot write {path}: {error.strerror}.") from error

    def finish(self, about_tokenizer: dict[str, Any]) -> None:
        index = part(self._name, ".idx")
        count, done = (index.stat().st_size - HEADER.size) // 4, 0
        for first in range(0, count, BLOCK):
            lengths = np.fromfile(
                index, "<i4", min(BLOCK, count - first), offset=HEADER.size + 4 * first
            )
            ends = done + np.cumsum(lengths, dtype=np.int64)
            self._append(".idx", ((ends - lengths) * self.dtype.itemsize).astype("<i8"))
            done = int(ends[-1])
        for first in range(0, count + 1, BLOCK):
            self._append(".idx", np.arange(first, min(first + BLOCK, count + 1), dtype="<i8"))
        with open(index, "r+b") as file:
            file.write(HEADER.pack(MAGIC, 1, self._code, count, count + 1))
        written = TokenFile(self._name, has_chats=self._has_chats)
        meta = {"version": META_VERSION, **about_tokenizer, "has_chats": self._has_chats}
        meta |= {"checksum": written.checksum(), "sample": written.sample_checksum}
        part(self._name, ".meta").write_text(json.dumps(meta) + "\n")
