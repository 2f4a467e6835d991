"""The kinds of block, and the element-wise operations that keep their structure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TypeAlias

from opledger.certify.runtime import windows
from opledger.certify.runtime.lazy import (
    Data,
    Lazy,
    call,
    diagonal,
    expanded,
    pointwise,
    reshaped,
    transposed,
)
from opledger.certify.runtime.windows import Window


@dataclass(frozen=True)
class Constant:
    data: float


@dataclass(frozen=True)
class Repeated:
    """One row in every row, or one column in every column."""

    data: Lazy


@dataclass(frozen=True)
class Dense:
    data: Lazy


@dataclass(frozen=True)
class Diagonal:
    data: Data
    """A column, or one number for all of it."""
    size: int


@dataclass(frozen=True)
class Kernel:
    """A convolution, whose weights may differ from place to place."""

    data: Lazy
    window: Window
    masked: bool = False
    """Whether the taps outside the image are known to be zero."""

    @property
    def uniform(self) -> bool:
        return self.data.shape[2] == 1

    @property
    def rows(self) -> int:
        return self.data.shape[1] * prod(self.window.places)


@dataclass(frozen=True)
class Scaled:
    """A block whose rows have yet to be multiplied, so that equal blocks can still be told."""

    factor: Data
    """A column, or one number."""
    base: "Plain"


Plain: TypeAlias = Constant | Repeated | Dense | Diagonal | Kernel
Block: TypeAlias = Plain | Scaled

ZERO = Constant(0.0)


def block_of(data: Data) -> Plain:
    if not isinstance(data, Lazy):
        return Constant(data)
    return Repeated(data) if 1 in data.shape else Dense(data)


def values(block: Block) -> Data:
    """Every element, in an array that broadcasts to the block's shape."""
    match block := settled(block):
        case Diagonal(data, size):
            return diagonal(data, size)
        case Kernel(data, window):
            return call(windows.to_matrix, (block.rows, window.columns), data, window)
    return block.data


def settled(block: Block) -> Plain:
    if not isinstance(block, Scaled):
        return block
    factor, base = block.factor, block.base
    if isinstance(base, Kernel) and isinstance(factor, Lazy):
        factor = reshaped(expanded(factor, base.rows, 1), 1, *_by_filter(base))
    return _with(base, pointwise("multiply", base.data, factor))


def scale_rows(block: Block, factor: Data) -> Block:
    own, base = _parts(block)
    factor = pointwise("multiply", own, factor)
    if factor == 0 or base == ZERO:
        return ZERO
    if factor == 1:
        return base
    cheap = isinstance(base, Repeated | Diagonal) and isinstance(factor, Lazy)
    return (
        settled(Scaled(factor, base)) if cheap or type(base) is Constant else Scaled(factor, base)
    )


def scale_columns(block: Block, column: Data) -> Block:
    if not isinstance(column, Lazy):
        return scale_rows(block, column)
    factor, base = _parts(block)
    if isinstance(base, Kernel):
        data = pointwise("multiply", base.data, unfolded(column, base.window))
        assert isinstance(data, Lazy)
        return scale_rows(Kernel(data, base.window, masked=True), factor)
    along = column if isinstance(base, Diagonal) else transposed(column)
    return scale_rows(_with(base, pointwise("multiply", base.data, along)), factor)


def unfolded(matrix: Data, window: Window) -> Lazy:
    n = matrix.shape[1] if isinstance(matrix, Lazy) else 1
    shape = (window.taps, 1, prod(window.places) * n)
    return call(windows.unfold, shape, expanded(matrix, window.columns, n), window)


def elementwise(op: str, *blocks: Block) -> Block:
    """The NumPy function of this name, except that zero times anything is zero."""
    match op, blocks:
        case "where", (Constant(holds), yes, no):
            return yes if holds else no
        case "negative", (a,):
            return scale_rows(a, -1.0)
        case "multiply", (a, b):
            for one, other in ((a, b), (b, a)):
                if isinstance(other, Constant):
                    return scale_rows(one, other.data)
            for one, other in ((a, b), (b, a)):
                if isinstance(vector := settled(other), Repeated):
                    if vector.data.shape[1] == 1:
                        return scale_rows(one, vector.data)
                    return scale_columns(one, transposed(vector.data))
        case "add" | "subtract", (a, b):
            (own, base), (others, other_base) = _parts(a), _parts(b)
            if b == ZERO:
                return a
            if a == ZERO:
                return b if op == "add" else scale_rows(b, -1.0)
            if base == other_base:
                return scale_rows(base, pointwise(op, own, others))
    plain = [settled(block) for block in blocks]
    alike = _alike([block for block in plain if not isinstance(block, Constant)])
    at_zero = (block.data if isinstance(block, Constant) else 0.0 for block in plain)
    if alike and pointwise(op, *at_zero) == 0:
        masked = all(isinstance(block, Kernel) and block.masked for block in alike)
        first = replace(alike[0], masked=masked) if isinstance(alike[0], Kernel) else alike[0]
        data = [(block if isinstance(block, Constant) else alike.pop(0)).data for block in plain]
        if op != "where" or isinstance(data[0], Lazy):
            return _with(first, pointwise(op, *data))
    return block_of(pointwise(op, *map(values, plain)))


def _parts(block: Block) -> tuple[Data, Plain]:
    return (block.factor, block.base) if isinstance(block, Scaled) else (1.0, block)


def _with(block: Plain, data: Data) -> Plain:
    if isinstance(block, Diagonal):
        return Diagonal(data, block.size)
    if isinstance(block, Kernel):
        assert isinstance(data, Lazy)
        return replace(block, data=data)
    return block_of(data)


def _by_filter(kernel: Kernel) -> tuple[int, int]:
    return kernel.data.shape[1], prod(kernel.window.places)


def _alike(blocks: Sequence[Plain]) -> list[Plain] | None:
    """The blocks as diagonals, or as kernels with one window, if they can be."""
    if all(isinstance(block, Diagonal) for block in blocks):
        return list(blocks)
    model = next((block for block in blocks if isinstance(block, Kernel)), None)
    if model is None:
        return None
    kernels, window = [], model.window
    for block in blocks:
        kernel = _as_kernel(block, model)
        if kernel is None or (joined := window.joined(kernel.window)) is None:
            return None
        kernels.append(kernel)
        window = joined
    return [_widened(kernel, window) for kernel in kernels]


def _as_kernel(block: Plain, model: Kernel) -> Kernel | None:
    if not isinstance(block, Diagonal):
        return block if isinstance(block, Kernel) else None
    channels, image = model.window[:2]
    if model.window.places != image:
        return None
    column = expanded(block.data, block.size if isinstance(block.data, Lazy) else channels, 1)
    shape = (channels, channels, column.size // channels)
    data = call(windows.from_diagonal, shape, column, channels)
    return Kernel(data, Window(channels, image, (1, 1), (1, 1), (0, 0), image), masked=True)


def _widened(kernel: Kernel, window: Window) -> Kernel:
    if kernel.window == window:
        return kernel
    shape = (window.taps, *kernel.data.shape[1:])
    data = call(windows.widen, shape, kernel.data, kernel.window, window)
    return Kernel(data, window, kernel.masked)
