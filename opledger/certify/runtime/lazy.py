"""Arrays that are described now and computed later, if at all.

Each has a leading axis for the batch, which `shape` leaves out. It has length 1 unless the array
`varies` with the input. The same call on the same arguments gives the same object.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from math import prod
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from opledger.graph.operators.machine import Tensor
from opledger.graph.operators.shapes import Shape

Array: TypeAlias = NDArray[np.float64]
Function: TypeAlias = Callable[..., Tensor]
"""Takes the array module first, and returns memory of its own unless it is among `VIEWS`."""


@dataclass(frozen=True, eq=False)
class Lazy:
    function: Function | None
    arguments: tuple[Any, ...]
    shape: Shape
    varies: bool
    number: int = field(default_factory=count().__next__)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def operands(self) -> list["Lazy"]:
        return [each for each in self.arguments if isinstance(each, Lazy)]


Data: TypeAlias = Lazy | float

_TALL, _COSTLY = 32, 1 << 22
"""The rows and the multiply-adds from which looking for zeros pays."""

_calls: WeakValueDictionary[Any, Lazy] = WeakValueDictionary()


def unknown(*shape: int) -> Lazy:
    return Lazy(None, (), shape, varies=True)


def known(array: NDArray[Any]) -> Lazy:
    return Lazy(_upload, (array,), array.shape, varies=False)


def call(function: Function, shape: Shape, *arguments: Any) -> Lazy:
    varies = any(isinstance(each, Lazy) and each.varies for each in arguments)
    return _calls.setdefault((function, arguments), Lazy(function, arguments, shape, varies))


def pointwise(op: str, *operands: Data) -> Data:
    """The NumPy function of this name. Arrays must have equally many dimensions."""
    shapes = [each.shape for each in operands if isinstance(each, Lazy)]
    if not shapes:
        with np.errstate(all="ignore"):
            return float(getattr(np, op)(*operands))
    if op == "multiply" and 1.0 in operands:
        return operands[operands[0] == 1.0]
    return call(ufunc, tuple(map(max, zip(*shapes, strict=True))), op, *operands)


def reshaped(x: Lazy, *shape: int) -> Lazy:
    if x.function is _reshape:
        x = x.arguments[0]
    return x if x.shape == shape else call(_reshape, shape, x, shape)


def transposed(x: Data) -> Data:
    if not isinstance(x, Lazy):
        return x
    return reshaped(x, *x.shape[::-1]) if 1 in x.shape else call(_transpose, x.shape[::-1], x)


def expanded(x: Data, *shape: int) -> Lazy:
    return x if isinstance(x, Lazy) and x.shape == shape else call(_expand, shape, x, shape)


def diagonal(x: Data, size: int) -> Lazy:
    return call(_diagonal, (size, size), expanded(x, size, 1))


def product(a: Lazy, b: Lazy) -> Lazy:
    """A product times a column is taken from the right, if its right factor is not per input."""
    if b.shape[1] == 1 and a.function is _product and not a.arguments[1].varies:
        left, right = a.arguments
        if left.size < a.size:
            return product(left, product(right, b))
    return call(_product, (a.shape[0], b.shape[1]), a, b)


def ufunc(xp: Any, op: str, *operands: Any) -> Tensor:
    return getattr(xp, op)(*operands)


def _upload(xp: Any, array: NDArray[Any]) -> Tensor:
    return xp.asarray(array, dtype="float64", order="C")[None]


def _reshape(xp: Any, x: Tensor, shape: Shape) -> Tensor:
    return x.reshape(len(x), *shape)


def _transpose(xp: Any, x: Tensor) -> Tensor:
    return x.swapaxes(1, 2)


def _expand(xp: Any, x: Any, shape: Shape) -> Tensor:
    out = xp.empty((1 if isinstance(x, float) else len(x), *shape))
    out[...] = x
    return out


def _diagonal(xp: Any, x: Tensor) -> Tensor:
    size = x.shape[1]
    out = xp.zeros((len(x), size * size))
    out[:, :: size + 1] = x[:, :, 0]
    return out.reshape(-1, size, size)


def _product(xp: Any, a: Tensor, b: Tensor) -> Tensor:
    """With one matrix for the whole batch, it is one large product and not many small ones."""
    if xp is np and len(b) == 1 and a.shape[1] >= _TALL and a[0].size * b.shape[2] >= _COSTLY:
        return _skipping_zeros(a, b[0])
    if len(b) == 1 and a.flags.c_contiguous:
        return (a.reshape(-1, a.shape[2]) @ b[0]).reshape(len(a), a.shape[1], -1)
    if len(a) == 1 and b.shape[2] == 1:
        return (b[:, :, 0] @ a[0].T)[:, :, None]
    return a @ b


def _skipping_zeros(a: Tensor, b: Array) -> Array:
    """A ReLU that is off for an input leaves a column of zeros, which no plan can know of."""
    out = np.empty((*a.shape[:2], b.shape[1]))
    for left, used, target in zip(a, a.any(1), out, strict=True):
        if np.count_nonzero(used) > 0.8 * len(used):
            np.matmul(left, b, out=target)
        else:
            np.matmul(left.compress(used, 1), b.compress(used, 0), out=target)
    return out


VIEWS = (_upload, _reshape, _transpose)
