"""The format of `torch.save`: a zip of one pickle, which describes tensors, and their storages."""

import collections
import contextlib
import functools
import io
import mmap
import pickle
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import jax.numpy as jnp
import numpy as np

from jax_rwkv.checkpoint._tensors import BadCheckpointError, LazyTensor, Tensors

STORAGE_DTYPES = {
    "BFloat16Storage": "bfloat16",
    "HalfStorage": "float16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}
STORAGE_ALIGNMENT = 64  # As PyTorch's, for readers that map the file.
LOCAL_HEADER = struct.Struct(
    "<26xHH"
)  # A record's; it ends in the sizes of two fields that follow.
# Where Lightning, DeepSpeed and hand-written loops put the weights, beside the optimiser's state.
WRAPPER_KEYS = ("state_dict", "model_state_dict", "module", "model")


# Tuples, because a pickle can rewrite the attributes of any mutable object it is handed.
class _Storage(NamedTuple):
    key: str
    dtype: str


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _TensorUnpickler(pickle.Unpickler):
    """Imports nothing: the few names that describe tensors stand for the methods below."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return self._view
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return self._parameter
            case "torch", _ if name in STORAGE_DTYPES:
                return STORAGE_DTYPES[name]
        raise BadCheckpointError(
            f"its pickle names {module}.{name}, which is refused: only plain tensors are loaded, "
            "and no code is run. Save the weights alone, with torch.save(model.state_dict(), path)."
        )

    def persistent_load(self, pid: Any) -> _Storage | None:
        match pid:
            case ("storage", str(dtype), str(key), _, _) if dtype in STORAGE_DTYPES.values():
                return _Storage(key, dtype)
        return None  # Harmless unless one of the weights is a view of it.

    def views(self) -> dict[str, _View]:
        try:
            return _weights_in(self.load())
        except BadCheckpointError:
            raise
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise BadCheckpointError(f"its pickle is damaged ({error!r}).") from error

    def _view(self, storage: Any, offset: Any, shape: Any, strides: Any, *extras: Any) -> _View:
        shape, strides = tuple(shape), tuple(strides)
        counts = (offset, *shape, *strides)
        if not isinstance(storage, _Storage) or len(shape) != len(strides):
            raise BadCheckpointError("its pickle describes a malformed tensor.")
        if not all(type(count) is int and count >= 0 for count in counts):
            raise BadCheckpointError("a tensor's offset, size or stride is not a whole number.")
        # After requires_grad and the hooks come flags that change the values, such as "neg".
        if any(extras[2:]):
            raise BadCheckpointError(f"a tensor has the unsupported flags {extras[2]}.")
        return _View(storage, offset, shape, strides)

    def _parameter(self, tensor: Any, *extras: Any) -> Any:
        return tensor


def _weights_in(content: Any) -> dict[str, _View]:
    if not isinstance(content, dict):
        raise BadCheckpointError("it does not hold a dictionary of named tensors.")
    for key in WRAPPER_KEYS:
        if isinstance(inner := content.get(key), dict):
            return _weights_in(inner)
    for name, view in content.items():
        if not isinstance(name, str) or not isinstance(view, _View):
            raise BadCheckpointError(
                f"its entry {name!r} is not a tensor. It must hold a state_dict, alone or under "
                f"one of the keys {', '.join(WRAPPER_KEYS)}."
            )
    return content


class _Archive:
    def __init__(self, archive: zipfile.ZipFile, file: BinaryIO) -> None:
        self._archive, self._file = archive, file
        pickles = [name for name in archive.namelist() if name.partition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            raise BadCheckpointError("it is a zip archive, but not one that torch.save wrote.")
        self._folder = pickles[0].removesuffix("data.pkl")
        self._verify = functools.cache(self._read_through)
        # Parts of one storage usually follow each other.
        self._read_record = functools.lru_cache(maxsize=1)(self._read_uncached)

    def tensors(self) -> Tensors:
        has_byte_order = self._folder + "byteorder" in self._archive.namelist()
        if has_byte_order and self._read_record("byteorder") != b"little":
            raise BadCheckpointError("it was saved on a big-endian machine, which is unsupported.")
        views = _TensorUnpickler(io.BytesIO(self._read_record("data.pkl"))).views()
        return {
            name: LazyTensor(view.shape, functools.partial(self._read_view, name, view))
            for name, view in views.items()
        }

    def _info(self, record: str) -> zipfile.ZipInfo:
        try:
            info: Any = self._archive.getinfo(self._folder + record)
        except KeyError:
            raise BadCheckpointError(f"it is damaged: the record {record} is missing.") from None
        # PyTorch can be told to write no checksums. It then writes 0, which is not verified.
        info.CRC = info.CRC or None
        return cast(zipfile.ZipInfo, info)

    def _pieces(self, record: str) -> Iterator[bytes]:
        try:
            with self._archive.open(self._info(record)) as stream:
                yield from iter(functools.partial(stream.read, 2**20), b"")
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise BadCheckpointError(f"it is damaged ({error}).") from error

    def _read_uncached(self, record: str) -> bytes:
        return b"".join(self._pieces(record))

    def _read_through(self, record: str) -> int:
        """Has zipfile check the record, and returns its size."""
        return sum(map(len, self._pieces(record)))

    def _map_record(self, record: str) -> bytes | memoryview:
        """One storage may hold the whole model. Mapped, only the part in use takes up memory."""
        info = self._info(record)
        if info.compress_type != zipfile.ZIP_STORED:
            return self._read_record(record)
        size = self._verify(record)
        mapped = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        fields = LOCAL_HEADER.unpack_from(mapped, info.header_offset)
        start = info.header_offset + LOCAL_HEADER.size + sum(fields)
        return mapped[start : start + size]

    def _read_view(self, name: str, view: _View, rows: slice) -> np.ndarray:
        dtype = jnp.dtype(view.storage.dtype)
        storage = self._map_record(f"data/{view.storage.key}")
        available = len(storage) // dtype.itemsize
        last = view.offset + sum((n - 1) * s for n, s in zip(view.shape, view.strides, strict=True))
        if last >= available:
            raise BadCheckpointError(
                f"it is damaged: {name} reaches element {last} of a storage of {available}."
            )
        # An axis of size 1 may carry any stride.
        axes = zip(view.shape, view.strides, strict=True)
        strides = [stride * dtype.itemsize if size > 1 else 0 for size, stride in axes]
        whole = np.ndarray(view.shape, dtype, storage, view.offset * dtype.itemsize, strides)
        return np.array(whole[rows] if view.shape else whole)  # A copy, so that the map closes.


@contextlib.contextmanager
def read(path: Path) -> Iterator[Tensors]:
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
        except zipfile.BadZipFile as error:
            raise BadCheckpointError(
                "it is truncated or damaged: the index at its end is unreadable. Download it again."
            ) from error
        with archive:
            yield _Archive(archive, file).tensors()


def _encode(value: str | int | bytes | tuple[Any, ...]) -> bytes:
    """Pickle opcodes that push `value`; bytes are opcodes already.

    `pickle.dumps` cannot do this: it insists on importing every name that it writes.
    """
    if isinstance(value, str):
        text = value.encode()
        return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
    if isinstance(value, int):
        return pickle.LONG1 + struct.pack("<Bq", 8, value)
    if isinstance(value, tuple):
        return pickle.MARK + b"".join(map(_encode, value)) + pickle.TUPLE
    return value


def _encode_name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _encode_call(module: str, name: str, *arguments: Any) -> bytes:
    return _encode_name(module, name) + _encode(arguments) + pickle.REDUCE


def _encode_tensor(key: str, array: np.ndarray) -> bytes:
    kind = next(kind for kind, dtype in STORAGE_DTYPES.items() if dtype == array.dtype.name)
    storage = _encode(("storage", _encode_name("torch", kind), key, "cpu", array.size))
    strides = tuple(int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim))
    requires_grad, hooks = pickle.NEWFALSE, _encode_call("collections", "OrderedDict")
    arguments = storage + pickle.BINPERSID, 0, array.shape, strides, requires_grad, hooks
    return _encode_call("torch._utils", "_rebuild_tensor_v2", *arguments)


def _write_record(archive: zipfile.ZipFile, file: io.BufferedWriter, name: str, data: Any) -> None:
    record = zipfile.ZipInfo(f"archive/{name}")
    record.CRC = record.compress_size = 0  # Placeholders, to measure the header.
    header_end = file.tell() + len(record.FileHeader(zip64=True)) + struct.calcsize("<2sH")
    padding = -header_end % STORAGE_ALIGNMENT
    record.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    with archive.open(record, "w", force_zip64=True) as stream:
        stream.write(data)


def write(tensors: Tensors, path: Path) -> None:
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        opcodes = [pickle.PROTO, b"\x02", pickle.EMPTY_DICT]
        for key, (name, tensor) in enumerate(tensors.items()):
            array = np.ascontiguousarray(tensor.read())
            _write_record(archive, file, f"data/{key}", array.reshape(-1).view(np.uint8))
            opcodes += [_encode(name), _encode_tensor(str(key), array), pickle.SETITEM]
        _write_record(archive, file, "data.pkl", b"".join([*opcodes, pickle.STOP]))
        _write_record(archive, file, "byteorder", b"little")
        _write_record(archive, file, "version", b"3\n")
