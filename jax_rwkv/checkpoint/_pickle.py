"""The pickle inside a .pth file, which says where each tensor lies.

Python's unpickler is not used, even a restricted one: a few bytes can make it allocate gigabytes,
hash a tuple for ever or overflow the C stack. Here each opcode takes a bounded time, only strings
are hashed, and nothing is imported or called.
"""

import collections
import enum
import math
import pickle
import pickletools
import struct
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jax_rwkv.checkpoint import _limits
from jax_rwkv.checkpoint._tensors import BadCheckpointError, LazyTensor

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
# Where Lightning, DeepSpeed and hand-written loops put the weights, beside the optimiser's state.
WRAPPER_KEYS = ("state_dict", "model_state_dict", "module", "model")
MOST_WRAPPERS = 4
OTHER_KEY = "<not a name>"

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BYTEARRAY8"),
    *("BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class Storage(NamedTuple):
    key: str
    dtype: str


class View(NamedTuple):
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Maker(enum.Enum):
    DICTIONARY = enum.auto()
    TENSOR = enum.auto()
    PARAMETER = enum.auto()


def _look_up(module: str, name: str) -> _Maker | str:
    match module, name:
        case "collections", "OrderedDict":
            return _Maker.DICTIONARY
        case "torch._utils", "_rebuild_tensor_v2":
            return _Maker.TENSOR
        case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
            return _Maker.PARAMETER
        case "torch", _ if name in STORAGE_DTYPES:
            return STORAGE_DTYPES[name]
    raise BadCheckpointError(
        f"its pickle names {module:.80}.{name:.80}, which is refused: only plain tensors are "
        "loaded, and no code is run. Save the weights alone, with "
        "torch.save(model.state_dict(), path)."
    )


def _storage(identity: Any) -> Storage | None:
    match identity:
        case ("storage", str(dtype), str(key), _, _) if dtype in STORAGE_DTYPES.values():
            _limits.check("the length of a storage's name", len(key), _limits.NAME_LENGTH)
            return Storage(key, dtype)
    return None  # Harmless unless one of the weights is a view of it.


def _make(maker: Any, arguments: Any) -> Any:
    if maker is _Maker.DICTIONARY and arguments == ():
        return {}
    if maker is _Maker.PARAMETER:
        return arguments[0]
    if maker is not _Maker.TENSOR:
        raise BadCheckpointError("its pickle is damaged (it calls what makes no tensor).")
    storage, offset, shape, strides = arguments[:4]
    _limits.check("the number of a tensor's axes", len(shape), _limits.AXES)
    if not isinstance(storage, Storage) or len(shape) != len(strides):
        raise BadCheckpointError("its pickle describes a malformed tensor.")
    if not all(type(n) is int and 0 <= n < 2**63 for n in (offset, *shape, *strides)):
        raise BadCheckpointError("a tensor's offset, size or stride is not a whole number.")
    # After requires_grad and the hooks come flags that change the values, such as "neg".
    if any(arguments[6:7]):
        raise BadCheckpointError("a tensor has flags, such as neg, that are unsupported.")
    return View(storage, offset, tuple(shape), tuple(strides))


def _set_items(dictionary: Any, items: list[Any]) -> None:
    for key, value in zip(items[::2], items[1::2], strict=True):
        key = key if type(key) is str else OTHER_KEY  # An optimiser's state has numbers.
        _limits.check("the length of a tensor's name", len(key), _limits.NAME_LENGTH)
        dictionary[key] = value


def _opcodes(data: bytes) -> Iterator[tuple[str, Any]]:
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if count == _limits.OPCODES:
            raise BadCheckpointError(f"its pickle is past the limit of {count:,} opcodes.")
        if opcode.name == "STRING":  # Only Python 2 wrote it, and it is slow to parse.
            raise BadCheckpointError("its pickle is damaged (it has the opcode STRING).")
        yield opcode.name, argument


def _run(data: bytes) -> Any:
    """Lists and sets become None: no weight is in one."""
    stack: list[Any] = []
    below_marks: list[list[Any]] = []
    memo: dict[int, Any] = {}

    def since_mark() -> list[Any]:
        nonlocal stack
        items, stack = stack, below_marks.pop()
        return items

    def last(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    for name, argument in _opcodes(data):
        match name:
            case _ if name in _LITERALS:
                stack.append(argument)
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                # Far larger numbers could be chosen to collide.
                memo[len(memo) if argument is None else argument % 2**32] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(memo[argument % 2**32])
            case "MARK":
                below_marks.append(stack)
                stack = []
            case "TUPLE":
                items = since_mark()
                stack.append(tuple(items))
            case _ if name in _TUPLE_SIZES:
                stack.append(tuple(last(_TUPLE_SIZES[name])))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "REDUCE":
                stack.append(_make(*last(2)))
            case "BINPERSID":
                stack.append(_storage(stack.pop()))
            case "GLOBAL":
                stack.append(_look_up(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_look_up(*(x if type(x) is str else "?" for x in last(2))))
            case "EMPTY_DICT" | "DICT":
                items = since_mark() if name == "DICT" else []
                stack.append({})
                _set_items(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = last(2) if name == "SETITEM" else since_mark()
                _set_items(stack[-1], items)
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append(None)
            case "LIST" | "FROZENSET":
                since_mark()
                stack.append(None)
            case "APPENDS" | "ADDITEMS" | "POP_MARK":
                since_mark()
            case "APPEND" | "POP" | "BUILD":  # What is built is a state_dict's list of versions.
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise BadCheckpointError(f"its pickle is damaged (it has the opcode {name}).")
    return stack.pop()


def read(data: bytes) -> dict[str, View]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of bad escapes in protocol 0's strings.
            if len(data) > _limits.OPCODES:  # Counting them is quicker than running them.
                collections.deque(_opcodes(data), maxlen=0)
            content = _run(data)
    except BadCheckpointError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise BadCheckpointError(f"its pickle is damaged ({error!s:.100}).") from error
    if not isinstance(content, dict):
        raise BadCheckpointError("it does not hold a dictionary of named tensors.")
    for _ in range(MOST_WRAPPERS):
        content = next((x for x in map(content.get, WRAPPER_KEYS) if isinstance(x, dict)), content)
    if "_strategy" in content:
        raise BadCheckpointError(
            "the rwkv package has converted it for one strategy. Use the original file."
        )
    for name, view in content.items():
        if not isinstance(view, View) or name == OTHER_KEY:
            raise BadCheckpointError(
                f"its entry {name!r} is not a tensor. It must hold a state_dict, alone or under "
                f"one of the keys {', '.join(WRAPPER_KEYS)}."
            )
    return dict(content)


def _encode(value: str | int | bytes | tuple[Any, ...]) -> bytes:
    """Opcodes that push `value`; bytes are opcodes already.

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


def _encode_tensor(key: str, tensor: LazyTensor) -> bytes:
    shape = tensor.shape
    kind = next(kind for kind, dtype in STORAGE_DTYPES.items() if dtype == tensor.dtype.name)
    storage = _encode(("storage", _encode_name("torch", kind), key, "cpu", math.prod(shape)))
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    requires_grad, hooks = pickle.NEWFALSE, _encode_call("collections", "OrderedDict")
    arguments = storage + pickle.BINPERSID, 0, shape, strides, requires_grad, hooks
    return _encode_call("torch._utils", "_rebuild_tensor_v2", *arguments)


def describe(tensors: Mapping[str, LazyTensor]) -> bytes:
    """The pickle of a dictionary whose n-th tensor fills the storage named n."""
    items = (
        _encode(name) + _encode_tensor(str(key), tensor) + pickle.SETITEM
        for key, (name, tensor) in enumerate(tensors.items())
    )
    return b"".join([pickle.PROTO, b"\x02", pickle.EMPTY_DICT, *items, pickle.STOP])
