"""Element-wise ops. Each function takes ATen's arguments in order, and gives the exact result and
the magnitude to which its error is relative."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opledger.graph.operators import reference
from opledger.graph.operators.reference import Array

Pair = tuple[Any, Any]


def _relative(function: Callable[..., Any]) -> Callable[..., Pair]:
    return lambda *operands: (y := function(*operands), abs(y))


def _sum(*terms: Any) -> Pair:
    return sum(terms), sum(map(abs, terms))


def _pow(x: Array, exponent: Any) -> Pair:
    """A scalar may be rounded first, and each operand magnifies the rounding of the other."""
    y = np.power(x, exponent)
    is_whole = (exponent == np.round(exponent)) & (abs(exponent) <= 256)
    return y, abs(y) * (1 + abs(exponent) / 2 + np.where(is_whole, 0, abs(np.log(abs(y)))))


def _gelu_backward(grad: Array, x: Array, approximate: str) -> Pair:
    if approximate == "tanh":
        gain = math.sqrt(2 / math.pi)
        tanh = np.tanh(gain * (x + 0.044715 * x**3))
        inner = x * gain * (1 + 3 * 0.044715 * x**2)
        return grad * (1 + tanh + inner * (1 - tanh**2)) / 2, abs(grad) * (1 + abs(inner))
    density = np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)
    return grad * ((1 + reference.erf(x / math.sqrt(2))) / 2 + x * density), abs(grad)


def _silu_backward(grad: Array, x: Array) -> Pair:
    gate = reference.sigmoid(x)
    return grad * gate * (1 + x * (1 - gate)), abs(grad) * gate * (1 + abs(x))


POINTWISE: dict[str, Callable[..., Pair]] = {
    "aten.add": lambda a, b, alpha: _sum(a, alpha * b),
    "aten.sub": lambda a, b, alpha: _sum(a, -alpha * b),
    "aten.rsub": lambda a, b, alpha: _sum(b, -alpha * a),
    "aten.addcmul": lambda a, b, c, value: _sum(a, value * b * c),
    "aten.addcdiv": lambda a, b, c, value: _sum(a, value * b / c),
    "aten.mul": _relative(np.multiply),
    "aten.div": _relative(np.divide),
    "aten.neg": _relative(np.negative),
    "aten.reciprocal": _relative(np.reciprocal),
    "aten.sqrt": _relative(np.sqrt),
    "aten.rsqrt": _relative(lambda x: 1 / np.sqrt(x)),
    "aten.exp": _relative(np.exp),
    "aten.log": _relative(np.log),
    "aten.tanh": _relative(np.tanh),
    "aten.relu": _relative(reference.relu),
    "aten.sigmoid": _relative(reference.sigmoid),
    "aten.silu": _relative(lambda x: x * reference.sigmoid(x)),
    "aten.pow": _pow,
    "aten.sin": lambda x: (np.sin(x), 1),
    "aten.cos": lambda x: (np.cos(x), 1),
    "aten.erf": lambda x: (reference.erf(x), 1),
    "aten.gelu": lambda x, approximate: (reference.gelu(x, approximate), abs(x)),
    "aten.gelu_backward": _gelu_backward,
    "aten.silu_backward": _silu_backward,
    "aten.tanh_backward": lambda grad, y: _sum(grad, -grad * y * y),
    "aten.sigmoid_backward": lambda grad, y: _sum(grad * y, -grad * y * y),
    "aten.threshold_backward": _relative(lambda grad, x, low: np.where(x <= low, 0, grad)),
}
