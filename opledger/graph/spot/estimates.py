"""What each kind of sample should come to. Each function takes a precision and the operands."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opledger.graph.operators import reference, rounding
from opledger.graph.operators.reference import Array
from opledger.graph.spot.pointwise import POINTWISE
from opledger.graph.spot.precision import FORMATS, Estimate, Precision, products

_FUNCTION = 32
"""Units of the working precision for a function. Attention's quick exponential takes 20."""


def product(
    precision: Precision,
    a: Array,
    b: Array,
    added: Array | None = None,
    alpha: Any = 1,
    beta: Any = 1,
) -> Estimate:
    exact, scale, peak = products(a, b, precision)
    if alpha != 1:  # A factor is rounded itself.
        scale = abs(alpha) * (scale + precision.unit * abs(exact))
        exact, peak = alpha * exact, max(abs(alpha), 1) * peak
    if added is None:
        return Estimate(exact, scale, peak)
    # A sum may start from what is added.
    units = math.sqrt(precision.stages) + 1 + (beta != 1)
    carried = math.sqrt(a.shape[-1]) * precision.working + units * precision.unit
    size = abs(added := beta * added)
    return Estimate(exact + added, scale + carried * size, peak + size)


def convolution(
    precision: Precision, a: Array, b: Array, added: Array | None, largest: Array
) -> Estimate:
    """Winograd and FFT algorithms spread an error over a tile or an image, so it is relative to
    the `largest` value in each operand, wherever that is."""
    exact, scale, peak = product(precision, a, b, added)
    transforms = _FUNCTION * precision.working
    transforms += FORMATS[precision.operands].roundoff / 2 if precision.operands else 0
    spread = largest.prod() * np.sqrt(a.shape[-1])
    return Estimate(exact, scale + transforms * spread, peak + spread)


def _logits(precision: Precision, query: Array, key: Array, mask: Array, factor: float) -> Estimate:
    wide = Precision(precision.sums, precision.sums, precision.operands)
    return product(wide, query, key.T, mask, factor)


def _weights_scale(precision: Precision, weights: Array, logits: Estimate) -> Array:
    """Relative to each weight. Those that are masked out have no error."""
    relative = logits.scale + precision.unit + _FUNCTION * precision.working
    return np.where(weights > 0, relative, 0)


def attention(
    precision: Precision, query: Array, key: Array, value: Array, mask: Array, factor: float
) -> Estimate:
    logits = _logits(precision, query, key, mask, factor)
    weights = reference.softmax(logits.exact, -1)
    errors = weights * _weights_scale(precision, weights, logits)
    exact, scale, peak = products(
        weights, value, precision, errors + FORMATS[precision.result].floor
    )
    # Every weight in a row shares the error of the sum that normalises it.
    return Estimate(exact, scale + errors.sum(-1, keepdims=True) * abs(exact), peak)


def attention_gradient(
    precision: Precision,
    of: str,
    query: Array,
    key: Array,
    value: Array,
    mask: Array,
    factor: float,
    grad: Array,
    output: Array,
    logsumexp: Array,
) -> Estimate:
    """For the given queries, from all keys, or for the given keys, from all queries."""
    logits, floor = _logits(precision, query, key, mask, factor), FORMATS[precision.result].floor
    weights = np.exp(logits.exact - logsumexp[:, None])
    relative = _weights_scale(precision, weights, logits)
    if of == "value":
        return products(weights.T, grad, precision, (weights * relative + floor).T)
    pull = products(grad, value.T, Precision(precision.sums, precision.sums, precision.operands))
    terms = grad * output
    centre_scale = (precision.unit + _FUNCTION * precision.working) * abs(terms).sum(-1)
    slopes = weights * (pull.exact - terms.sum(-1, keepdims=True)) * factor
    errors = abs(slopes) * relative + weights * (pull.scale + centre_scale[:, None]) * abs(factor)
    errors += floor
    if of == "key":
        exact, scale, peak = products(slopes.T, query, precision, errors.T)
    else:
        exact, scale, peak = products(slopes, key, precision, errors)
        # All slopes of a query share the error of its centre.
        scale += centre_scale[:, None] * abs(factor * reference.matmul(weights, key))
    return Estimate(exact, scale, peak + pull.peak.max())


def pointwise(precision: Precision, op: str, *operands: Any) -> Estimate:
    """Two roundings to the result's format: a scalar may be rounded before it is used."""
    exact, magnitude = POINTWISE[op](*operands)
    scale = magnitude * (2 * precision.unit + _FUNCTION * precision.working)
    # That can do far more: 0.9999 is 1 in float16, and a threshold can move past a value.
    rounded = FORMATS[precision.result].rounded
    if any(type(x) is float and rounded(x) != x for x in operands):
        moved, _ = POINTWISE[op](*(rounded(x) if type(x) is float else x for x in operands))
        scale = scale + np.where(np.isfinite(moved), abs(moved - exact), 0)
    return Estimate(exact, scale, magnitude + sum(abs(x) for x in operands if type(x) is not str))


def _rounded(precision: Precision, exact: Array, units: Any, peak: Any = 0) -> Estimate:
    """Computed with so many units of error in the working precision, and rounded once."""
    return Estimate(exact, precision.working * units + 2 * precision.unit * abs(exact), peak)


def total(precision: Precision, x: Array, factor: float) -> Estimate:
    exact, scale, peak = product(precision, x, np.ones((x.shape[-1], 1)), alpha=factor)
    return Estimate(exact[:, 0], scale[:, 0], peak[:, 0])


def extreme(precision: Precision, x: Array, sign: float) -> Estimate:
    return _rounded(precision, sign * (sign * x).max(-1), 0)


def softmax(precision: Precision, x: Array) -> Estimate:
    y = reference.softmax(x, -1)
    return _rounded(precision, y, np.where(y > 0, rounding.softmax(y, x, -1), 0) + _FUNCTION * y)


def log_softmax(precision: Precision, x: Array) -> Estimate:
    """On the CPU, the sum and its logarithm are rounded to the result's format."""
    largest = x.max(-1, keepdims=True)
    y = x - largest - np.log(np.exp(x - largest).sum(-1, keepdims=True))
    exact, scale, peak = _rounded(precision, y, x.shape[-1] + _FUNCTION + abs(x) + abs(largest))
    return Estimate(exact, scale + 2 * precision.unit, peak + abs(y) + x.shape[-1])


def layer_norm(
    precision: Precision, x: Array, weight: Array | None, bias: Array | None, eps: float
) -> Estimate:
    given = (x, weight, bias, x.shape[-1:], eps)
    y = reference.layer_norm(*given)
    units = rounding.layer_norm(y, *given) + (0 if bias is None else abs(bias))
    return _rounded(precision, y, units, abs(y) + (x * x).sum(-1, keepdims=True))


KINDS: dict[str, Callable[..., Estimate]] = {
    function.__name__: function
    for function in (
        product,
        convolution,
        attention,
        attention_gradient,
        pointwise,
        total,
        extreme,
        softmax,
        log_softmax,
        layer_norm,
    )
}
