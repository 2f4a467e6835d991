"""Samples of element-wise ops, and of ops along some dimensions."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from random import Random
from typing import Any

from torch import Tensor

from opledger.graph.spot.pointwise import POINTWISE
from opledger.recorder.pytorch.spot.cut import (
    LONGEST,
    SIDE,
    Cut,
    Named,
    Plan,
    precision_of,
    side,
    spaced,
)

_PARTIAL_SUMS = 8
"""Threads' partial sums that may be stored in the result's format."""


def _grid(random: Random, shape: Sequence[int], most: int) -> tuple[slice, ...]:
    """About so many places, in the last two dimensions."""
    places = []
    for at, size in enumerate(reversed(shape)):
        count = min(size, most, SIDE if at == 0 and len(shape) > 1 else most)
        places.append(spaced(random, size, count))
        most //= count
    return tuple(reversed(places))


def _pointwise(op: str, named: Named, result: Tensor, random: Random) -> Cut:
    places = _grid(random, result.shape, SIDE * SIDE)
    operands = [
        value.expand(result.shape)[places] if isinstance(value, Tensor) else value
        for value in named.values()
    ]
    return Cut("pointwise", precision_of(result), (op, *operands), result[places])


def _is_plain(op: str, named: Named) -> bool:
    """An integer tensor, a single value of another dtype or a leading number is rounded first."""
    tensors = [value for value in named.values() if isinstance(value, Tensor)]
    is_mixed = len({each.dtype for each in tensors}) > 1 and not all(map(Tensor.dim, tensors))
    leads = not isinstance(next(iter(named.values())), Tensor) and op != "aten.pow"
    is_floating = all(map(Tensor.is_floating_point, tensors))
    return is_floating and not (is_mixed or leads or "rounding_mode" in named)


def _dims(named: Named) -> list[int]:
    x = named.get("self", named.get("input"))
    if "normalized_shape" in named:
        return list(range(x.dim() - len(named["normalized_shape"]), x.dim()))
    dims = named.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(x.dim())
    return sorted(dim % x.dim() for dim in dims)


def _length(named: Named) -> int:
    return prod(named.get("self", named.get("input")).shape[dim] for dim in _dims(named))


def _along(kind: str, rest: Callable[[Named], tuple[Any, ...]] = lambda named: ()) -> Plan:
    def cut(named: Named, results: Any, random: Random) -> Cut:
        x, dims = named.get("self", named.get("input")), _dims(named)
        result = results if isinstance(results, Tensor) else results[0]
        kept = [dim for dim in range(x.dim()) if dim not in dims]
        shape, length = [x.shape[dim] for dim in kept], _length(named)
        reduces = kind in ("total", "extreme")
        places = _grid(random, shape, side(length) if reduces else min(side(length), 2))

        def rows(tensor: Tensor) -> Tensor:
            return tensor.permute(*kept, *dims)[places].reshape(-1, length)

        entries = result.view(shape)[places].flatten() if reduces else rows(result)
        precision = precision_of(result, _PARTIAL_SUMS if kind == "total" else 1)
        return Cut(kind, precision, (rows(x), *rest(named)), entries)

    def fits(named: Named) -> bool:
        x = named.get("self", named.get("input"))
        is_cast = named.get("dtype") not in (None, x.dtype)
        return x.dim() and x.is_floating_point() and not is_cast and _length(named) <= LONGEST

    return Plan(cut, fits)


def _affine(named: Named) -> tuple[Any, ...]:
    given = (named["weight"], named["bias"])
    return (*(None if each is None else each.flatten() for each in given), named["eps"])


PLANS = {
    **{op: Plan(partial(_pointwise, op), partial(_is_plain, op)) for op in POINTWISE},
    "aten.sum": _along("total", lambda named: (1,)),
    "aten.mean": _along("total", lambda named: (1 / _length(named),)),
    "aten.amax": _along("extreme", lambda named: (1,)),
    "aten.amin": _along("extreme", lambda named: (-1,)),
    "aten._softmax": _along("softmax"),
    "aten._log_softmax": _along("log_softmax"),
    "aten.native_layer_norm": _along("layer_norm", _affine),
}
