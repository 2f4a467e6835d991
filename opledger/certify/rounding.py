"""How far floating-point arithmetic can move an affine neuron from its exact value.

A plan gives each such neuron one more input, which ranges over that error. The certifier then
bounds the model as it really runs, with no rule of its own for it.
"""

import numpy as np

from opledger.certify.network import Affine, Network, as_column
from opledger.certify.runtime.sparse import ALL, ANY, Sparse, elementwise, matmul, scalar

_OWN = 16 * np.finfo(np.float64).eps
"""The certifier's own error, for each neuron that a sum of its own may pass through."""


def error_bound(
    network: Network, layer: Affine, weights: Sparse, lower: Sparse, upper: Sparse
) -> Sparse:
    """It holds for sums in any order, fused or not, and with subnormals flushed to zero."""
    limits = np.finfo(network.dtype)
    # One rounding more, for an input that is given more precisely than the model takes it.
    model = np.expm1((layer.roundings + 1) * np.log1p(float(limits.eps) / 2))
    share = model + _OWN * sum(each.size for each in network.layers)
    tiny, most = float(limits.smallest_normal), float(limits.max) / (1 + share)

    reach = elementwise("maximum", elementwise("negative", lower), upper)
    reach = elementwise("add", reach, scalar(tiny / share))
    # A value on the way may overflow, though a later factor would have brought it back.
    safe = elementwise("greater", scalar(most / layer.gain * (layer.gain < most)), reach)
    reach = elementwise("where", safe, reach, scalar(np.inf))
    (key,) = weights.rows
    bulk = as_column(layer.bulk + 2 * (layer.underflows + 1) * tiny / share)
    total = matmul(elementwise("absolute", weights), reach)
    total = elementwise("add", total, Sparse(weights.rows, ANY, {(key, ALL): bulk}))
    fits = elementwise("greater", scalar(most), total)
    return elementwise("where", fits, elementwise("multiply", total, scalar(share)), scalar(np.inf))
