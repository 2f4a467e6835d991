"""The matrix product of two blocks."""

from math import prod

from opledger.certify.runtime import windows
from opledger.certify.runtime.blocks import (
    ZERO,
    Block,
    Diagonal,
    Kernel,
    Scaled,
    block_of,
    scale_columns,
    scale_rows,
    settled,
    unfolded,
    values,
)
from opledger.certify.runtime.lazy import Lazy, call, expanded, pointwise, product


def matmul(a: Block, b: Block, depth: int) -> Block:
    """`depth` is the number of `a`'s columns."""
    match a, b:
        case _ if ZERO in (a, b):
            return ZERO
        case Scaled(factor, base), _:
            return scale_rows(matmul(base, b, depth), factor)
        case Diagonal(factor), _:
            return scale_rows(b, factor)
        case _, Diagonal(factor):
            return scale_columns(a, factor)
        case _, Scaled(factor, base):
            # A kernel stays the same in all places if the other side is not.
            uniform = isinstance(base, Kernel) and base.uniform
            if isinstance(a, Kernel) and a.uniform and isinstance(factor, Lazy) and not uniform:
                return matmul(a, settled(b), depth)
            return matmul(scale_columns(a, factor), base, depth)
        case Kernel(), Kernel() if composed := _composed(a, b):
            return composed
        case Kernel(data, window), _ if not (isinstance(b, Kernel) and _rows_are_fewer(a, b)):
            right = values(b)
            n = right.shape[1] if isinstance(right, Lazy) else 1
            return block_of(call(windows.apply, (a.rows, n), data, unfolded(right, window), n))
    left = values(a)
    left = expanded(left, left.shape[0] if isinstance(left, Lazy) else 1, depth)
    if isinstance(b, Kernel):
        shape = (left.shape[0], b.window.columns)
        return block_of(call(windows.pull, shape, left, b.data, b.window))
    right = values(b)
    right = expanded(right, depth, right.shape[1] if isinstance(right, Lazy) else 1)
    return block_of(product(left, right))


def _rows_are_fewer(a: Kernel, b: Kernel) -> bool:
    """Of two kernels that make no third, whether the left is the cheaper one to write out."""
    return a.rows < b.window.columns or not a.uniform


def _composed(a: Kernel, b: Kernel) -> Kernel | None:
    outer, inner = a.window, b.window
    window = outer.then(inner)
    if outer.image != inner.places or window.taps >= window.columns:
        return None
    if b.uniform:
        left = a.data
        if outer.overhangs and not a.masked:
            masked = pointwise("multiply", left, unfolded(1.0, outer))
            assert isinstance(masked, Lazy)
            left = masked
        shape = (window.taps, *left.shape[1:])
        return Kernel(call(windows.compose, shape, left, b.data, outer, inner), window)
    if a.uniform:
        shape = (window.taps, a.data.shape[1], prod(window.places))
        return Kernel(call(windows.push, shape, a.data, b.data, outer, inner), window)
    return None
