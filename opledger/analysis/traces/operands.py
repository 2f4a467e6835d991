"""The inputs and outputs of a node."""

import re
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from opledger.graph import Argument, TensorSpec

MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)
"""What reading a damaged node may raise."""

_SPELLINGS = {
    "float32": "float",
    "float64": "double",
    "float16": "half",
    "int8": "char,signed char",
    "uint8": "byte,unsigned char",
    "int16": "short,short int",
    "uint16": "unsigned short,short unsigned int",
    "int32": "int",
    "uint32": "unsigned int",
    "int64": "long,long int,long long,long long int,__int64",
    "uint64": "unsigned long,long unsigned int",
    "complex32": "complexhalf,complex<half>",
    "complex64": "complexfloat,complex<float>",
    "complex128": "complexdouble,complex<double>",
}
_DTYPES = {each: dtype for dtype, spellings in _SPELLINGS.items() for each in spellings.split(",")}
_TENSOR = re.compile(r"Tensor\(([^()]*)")
_NOTHING = Raw(b"[]")


def dtype_named(name: str) -> str:
    """From the name of a C++ type or of a `ScalarType`."""
    name = name.replace("c10::", "").lower()
    return _DTYPES.get(name, name)


class Tensor(NamedTuple):
    """`path` leads to its value, and `span` counts the elements from its first to its last."""

    spec: TensorSpec
    path: tuple[int, ...]
    span: int


class Side(Struct):
    """A tensor's value is `[tensor, storage, offset, elements, bytes per element, device]`."""

    values: list[Any] = []
    shapes: Raw = _NOTHING
    types: Raw = _NOTHING
    strides: Raw = _NOTHING

    def outline(self) -> bytes:
        return b"%b%b%b" % (self.shapes, self.types, self.strides)

    def tensors(self, side: int) -> list[Any]:
        """For each value a `Tensor`, None, or a list of such."""
        shapes, types, strides = map(msgspec.json.decode, (self.shapes, self.types, self.strides))
        strides += [None] * len(types)  # Before schema 1.1.1 there are none.
        found = zip(self.values, shapes, strides, types, strict=False)
        return [
            _walk(value, shape, stride, iter(_TENSOR.findall(kind)), (side, at))
            if "Tensor(" in kind
            else None
            for at, (value, shape, stride, kind) in enumerate(found)
        ]


def _walk(value: Any, shape: Any, stride: Any, types: Iterator[str], path: tuple[int, ...]) -> Any:
    if not isinstance(value, list):
        return None
    if len(value) != 6 or not isinstance(value[5], str) or not isinstance(value[0], int):
        items = zip(value, shape, stride or [None] * len(value), strict=True)
        return [_walk(*item, types, (*path, at)) for at, item in enumerate(items)]
    name = next(types, "")
    if name.startswith("nullptr"):
        return None
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"{shape} is no shape")
    span = prod(shape)
    if span and stride:
        span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return Tensor(TensorSpec(dtype_named(name), tuple(shape)), path, span)


def value_of(tensor: Tensor, values: Any) -> Any:
    for at in tensor.path:
        values = values[at]
    return values


def flatten(found: Any) -> list[Tensor]:
    if isinstance(found, list):
        return [tensor for item in found for tensor in flatten(item)]
    return [found] if found else []


def argument(found: Any) -> Argument:
    return tuple(map(argument, found)) if isinstance(found, list) else found and found.spec


decode_sides = msgspec.json.Decoder(tuple[Side, Side]).decode


def is_storeless(operands: bytes) -> bool:
    """Whether a node's first result is a tensor on no device, as a batched or a sparse one is."""
    if b'""' not in operands:
        return False
    outputs = decode_sides(operands)[1]
    results = flatten(outputs.tensors(1))
    return bool(results) and value_of(results[0], (None, outputs.values))[5] == ""
