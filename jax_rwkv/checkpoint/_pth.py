"""The format of `torch.save`: a zip of one pickle, which describes tensors, and their storages."""

import collections
import contextlib
import functools
import io
import json
import os
import shutil
import struct
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

import jax.numpy as jnp
import numpy as np

from jax_rwkv.checkpoint import _limits, _pickle
from jax_rwkv.checkpoint._tensors import BadCheckpointError, Content, LazyTensor, copy_rows

STORAGE_ALIGNMENT = 64  # As PyTorch's, for readers that map the file.
# A record's header ends in the sizes of two fields that follow it.
LOCAL_HEADER = struct.Struct("<26xHH")
NOTES = "jax_rwkv.json"  # PyTorch passes over a record that it does not know.
PIECE_BYTES = 2**20
ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError, OverflowError


class _File(io.BufferedReader):
    """zipfile reads an archive's index in one call, and nothing else so large is read at once."""

    def read(self, size: int | None = -1, /) -> bytes:
        _limits.check("the size of its index", size or 0, _limits.TABLE_BYTES)
        return super().read(size)


class _Archive:
    def __init__(self, archive: zipfile.ZipFile, file: BinaryIO, stack: contextlib.ExitStack):
        self._archive, self._file, self._stack = archive, file, stack
        self._size = os.fstat(file.fileno()).st_size
        pickles = [name for name in archive.namelist() if name.partition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            raise BadCheckpointError("it is a zip archive, but not one that torch.save wrote.")
        self._folder = pickles[0].removesuffix("data.pkl")
        self._locks: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)
        self._zip_lock = threading.Lock()
        self._unpacked: BinaryIO | None = None
        self._locate = functools.cache(self._verify)

    def content(self) -> Content:
        names = {name.removeprefix(self._folder) for name in self._archive.namelist()}
        if "byteorder" in names and self._read_table("byteorder") != b"little":
            raise BadCheckpointError("it was saved on a big-endian machine, which is unsupported.")
        views = _pickle.read(self._read_table("data.pkl"))
        _limits.check_names(views)
        tensors = {name: self._tensor(name, view) for name, view in views.items()}
        records = {f"data/{view.storage.key}" for view in views.values()}
        unpacked = sum(self._info(record).file_size for record in records)
        _limits.check_expansion("its records", unpacked, self._size)
        _limits.check_expansion("its tensors", sum(t.nbytes for t in tensors.values()), self._size)
        notes = _limits.parse_json(self._read_table(NOTES), NOTES) if NOTES in names else {}
        return Content(tensors, {key: note for key, note in notes.items() if type(note) is str})

    def _info(self, record: str) -> zipfile.ZipInfo:
        try:
            info: Any = self._archive.getinfo(self._folder + record)
        except KeyError:
            raise BadCheckpointError(f"it is damaged: the record {record} is missing.") from None
        if not 0 <= info.header_offset <= self._size - info.compress_size:
            raise BadCheckpointError(f"it is damaged: the record {record} lies outside the file.")
        # zipfile cannot bound what one read of the other methods expands to.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BadCheckpointError(f"the record {record} is damaged, or packed unlike PyTorch's.")
        # PyTorch can be told to write no checksums. It then writes 0, which is not verified.
        info.CRC = info.CRC or None
        return cast(zipfile.ZipInfo, info)

    @contextlib.contextmanager
    def _open(self, record: str) -> Iterator[IO[bytes]]:
        """One at a time: an archive's streams share a position, which some Pythons mishandle."""
        try:
            with self._zip_lock, self._archive.open(self._info(record)) as stream:
                yield stream
        except ZIP_ERRORS as error:
            raise BadCheckpointError(f"it is damaged ({error!s:.200}).") from error

    def _read_table(self, record: str) -> bytes:
        _limits.check(f"the size of {record}", self._info(record).file_size, _limits.TABLE_BYTES)
        with self._open(record) as stream:
            return b"".join(iter(functools.partial(stream.read, PIECE_BYTES), b""))

    def _verify(self, record: str) -> tuple[BinaryIO, int]:
        """Checks a record, and returns a file and the offset at which it lies there."""
        info, descriptor = self._info(record), self._file.fileno()
        with self._open(record) as stream:  # This checks its header.
            if info.compress_type != zipfile.ZIP_STORED:
                return self._unpack(stream, info.file_size)
        fields = LOCAL_HEADER.unpack(os.pread(descriptor, LOCAL_HEADER.size, info.header_offset))
        start = info.header_offset + LOCAL_HEADER.size + sum(fields)
        if (end := start + info.file_size) > self._size or info.file_size != info.compress_size:
            raise BadCheckpointError(f"it is damaged: the record {record} ends early.")
        checksum = 0
        for place in range(start, end, PIECE_BYTES) if info.CRC else ():
            piece = os.pread(descriptor, min(PIECE_BYTES, end - place), place)
            checksum = zlib.crc32(piece, checksum)
        if checksum != (info.CRC or 0):
            raise BadCheckpointError(f"it is damaged (Bad CRC-32 for the record {record}).")
        return self._file, start

    def _unpack(self, stream: IO[bytes], size: int) -> tuple[BinaryIO, int]:
        """Not into memory, since one storage may hold the whole model."""
        if self._unpacked is None:
            self._unpacked = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        start = self._unpacked.tell()
        shutil.copyfileobj(stream, self._unpacked, PIECE_BYTES)
        self._unpacked.flush()
        if self._unpacked.tell() != start + size:
            raise EOFError("a record ends early")
        return self._unpacked, start

    def _tensor(self, name: str, view: _pickle.View) -> LazyTensor:
        dtype, record = jnp.dtype(view.storage.dtype), f"data/{view.storage.key}"
        available = self._info(record).file_size // dtype.itemsize
        axes = list(zip(view.shape, view.strides, strict=True))
        if 0 in view.shape:
            raise BadCheckpointError(f"{name} is empty: its shape is {view.shape}.")
        if (last := view.offset + sum((size - 1) * stride for size, stride in axes)) >= available:
            raise BadCheckpointError(
                f"it is damaged: {name} reaches element {last} of a storage of {available}."
            )
        # An axis of size 1 may carry any stride.
        strides = [stride * dtype.itemsize if size > 1 else 0 for size, stride in axes]
        lock = self._locks[record]

        def read_rows(rows: slice) -> np.ndarray:
            with lock:
                file, start = self._locate(record)
            offset = start + view.offset * dtype.itemsize
            return copy_rows(file, offset, view.shape, dtype, strides, rows)

        return LazyTensor(view.shape, dtype, read_rows)


@contextlib.contextmanager
def read(path: Path) -> Iterator[Content]:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(_File(io.FileIO(path)))
        try:
            archive = stack.enter_context(zipfile.ZipFile(file))
        except ZIP_ERRORS as error:
            raise BadCheckpointError(
                "it is truncated or damaged: the index at its end is unreadable. Download it again."
            ) from error
        yield _Archive(archive, file, stack).content()


def _write_record(archive: zipfile.ZipFile, file: BinaryIO, name: str, data: Any) -> None:
    record = zipfile.ZipInfo(f"archive/{name}")
    record.CRC = record.compress_size = 0  # Placeholders, to measure the header.
    header_end = file.tell() + len(record.FileHeader(zip64=True)) + struct.calcsize("<2sH")
    padding = -header_end % STORAGE_ALIGNMENT
    record.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    with archive.open(record, "w", force_zip64=True) as stream:
        stream.write(data)


def write(content: Content, path: Path) -> None:
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for key, tensor in enumerate(content.tensors.values()):
            _write_record(archive, file, f"data/{key}", tensor.read_bytes())
        _write_record(archive, file, "data.pkl", _pickle.describe(content.tensors))
        _write_record(archive, file, "byteorder", b"little")
        _write_record(archive, file, "version", b"3\n")
        if content.notes:
            _write_record(archive, file, NOTES, json.dumps(content.notes).encode())
