"""The array work behind convolution blocks.

A kernel's data is (batch, tap, filter, place). Its matrix has a row for each filter and place, and
a tap is a channel and a position in the window. With one place, all places have the same weights.
"""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any, NamedTuple, TypeAlias

from opledger.graph.operators.machine import Tensor

Pair: TypeAlias = tuple[int, int]


class Window(NamedTuple):
    """A window that slides over an image. Taps that fall outside the image mean nothing."""

    channels: int
    image: Pair
    size: Pair
    stride: Pair
    before: Pair
    """How far its first place starts outside the image."""
    places: Pair

    @property
    def columns(self) -> int:
        return self.channels * prod(self.image)

    @property
    def taps(self) -> int:
        return self.channels * prod(self.size)

    @property
    def after(self) -> Pair:
        return _pair(
            max((places - 1) * stride + size - before - image, 0)
            for image, size, stride, before, places in zip(*self[1:], strict=True)
        )

    @property
    def overhangs(self) -> bool:
        return any((*self.before, *self.after))

    def then(self, inner: "Window") -> "Window":
        """What this window sees of the image behind its own, which `inner` made."""
        return inner._replace(
            size=_pair((self.size[a] - 1) * inner.stride[a] + inner.size[a] for a in (0, 1)),
            stride=_pair(self.stride[a] * inner.stride[a] for a in (0, 1)),
            before=_pair(self.before[a] * inner.stride[a] + inner.before[a] for a in (0, 1)),
            places=self.places,
        )

    def joined(self, other: "Window") -> "Window | None":
        """The smallest window that holds both, if they move together."""
        if self._replace(size=other.size, before=other.before) != other:
            return None
        before = _pair(map(max, self.before, other.before))
        ends = (max(each.size[a] - each.before[a] for each in (self, other)) for a in (0, 1))
        return self._replace(before=before, size=_pair(map(sum, zip(before, ends, strict=True))))


def _pair(values: Any) -> Pair:
    first, second = values
    return first, second


def _sliding(xp: Any, x: Tensor, window: Window) -> Tensor:
    """A view of (batch, column, n) as (batch, channel, *size, *places, n)."""
    (top, left), (bottom, right), (height, width) = window.before, window.after, window.image
    batch, n = len(x), x.shape[2]
    padded = xp.zeros((batch, window.channels, top + height + bottom, left + width + right, n))
    image = x.reshape(batch, window.channels, height, width, n)
    padded[:, :, top : top + height, left : left + width] = image
    *outer, down, across, inner = padded.strides
    return xp.lib.stride_tricks.as_strided(
        padded,
        (batch, window.channels, *window.size, *window.places, n),
        (*outer, down, across, down * window.stride[0], across * window.stride[1], inner),
    )


def unfold(xp: Any, x: Tensor, window: Window) -> Tensor:
    """What each tap sees of each column of `x`, as (batch, tap, 1, place * column)."""
    return xp.array(_sliding(xp, x, window), order="C").reshape(len(x), window.taps, 1, -1)


def apply(xp: Any, kernel: Tensor, seen: Tensor, n: int) -> Tensor:
    """A kernel times a matrix of `n` columns, which has been unfolded."""
    if kernel.shape[3] == 1:
        out = kernel[..., 0].swapaxes(1, 2) @ seen[:, :, 0]
    elif n == 1:
        out = xp.einsum("...kfp,...kp->...fp", kernel, seen[:, :, 0])
    else:
        seen = seen.reshape(*seen.shape[:2], -1, n).swapaxes(1, 2)
        out = (xp.ascontiguousarray(kernel.swapaxes(1, 3)) @ seen).swapaxes(1, 2)
    return out.reshape(len(out), -1, n)


def _reach(window: Window, axis: int) -> Iterator[tuple[int, slice, slice]]:
    """For each offset in the window: the places where it is in the image, and what it sees."""
    image, size, stride, before, places = (each[axis] for each in window[1:])
    for offset in range(size):
        first = max(0, -((offset - before) // stride))
        end = min(places, (image - 1 + before - offset) // stride + 1)
        if first < end:
            start = first * stride + offset - before
            yield offset, slice(first, end), slice(start, start + (end - first) * stride, stride)


def _fold(xp: Any, x: Tensor, kernel: Tensor, window: Window) -> Tensor:
    """A kernel's transpose times (batch, filter * place, n), as (batch, channel, *image, n)."""
    batch, n, (filters, places) = max(len(x), len(kernel)), x.shape[2], kernel.shape[2:]
    x = xp.ascontiguousarray(x).reshape(len(x), filters, -1, n)
    kernel = kernel.reshape(len(kernel), window.channels, *window.size, filters, places)
    out = xp.zeros((batch, window.channels, *window.image, n))
    down, across = list(_reach(window, 0)), list(_reach(window, 1))
    # As many of the window's rows at once as make a product no larger than twice `x`.
    height = max(1, 2 * filters // (window.channels * window.size[1]))
    for top in range(0, window.size[0], height):
        weights = kernel[:, :, top : top + height].reshape(len(kernel), -1, filters, places)
        if places == 1:
            part = weights[..., 0] @ x.reshape(len(x), filters, -1)
        else:
            weights = xp.ascontiguousarray(weights.transpose(0, 3, 1, 2))
            part = (weights @ x.swapaxes(1, 2)).swapaxes(1, 2)
        part = part.reshape(batch, window.channels, -1, window.size[1], *window.places, n)
        for (i, rows, image_rows), (j, columns, image_columns) in product(down, across):
            if top <= i < top + height:
                target = out[:, :, image_rows, image_columns]
                target += part[:, :, i - top, j, rows, columns]
    return out


def pull(xp: Any, x: Tensor, kernel: Tensor, window: Window) -> Tensor:
    """A matrix times a kernel: a transposed convolution of each row."""
    out = _fold(xp, x.swapaxes(1, 2), kernel, window)
    return out.reshape(len(out), window.columns, -1).swapaxes(1, 2)


def compose(xp: Any, left: Tensor, right: Tensor, outer: Window, inner: Window) -> Tensor:
    """A kernel times one that is the same in all places. `left` is zero outside its image."""
    whole = outer.then(inner)
    window = inner._replace(image=whole.size, before=(0, 0), places=outer.size)
    out = _fold(xp, left.reshape(*left.shape[:2], -1), right, window)
    return out.reshape(len(out), whole.taps, *left.shape[2:])


def push(xp: Any, left: Tensor, right: Tensor, outer: Window, inner: Window) -> Tensor:
    """A kernel that is the same in all places, times one that is not."""
    whole, batch, filters = outer.then(inner), max(len(left), len(right)), left.shape[2]
    seen = _sliding(xp, right.reshape(-1, outer.columns, 1), outer)
    left = left.reshape(len(left), 1, outer.channels, *outer.size, filters)
    out = xp.zeros((batch, inner.channels, *whole.size, filters, prod(outer.places)))
    for i, j in product(*map(range, outer.size)):
        part = seen[:, :, i, j].reshape(len(right), inner.taps, outer.channels, -1)
        part = left[:, :, :, i, j].swapaxes(2, 3) @ xp.ascontiguousarray(part)
        top, side = i * inner.stride[0], j * inner.stride[1]
        target = out[:, :, top : top + inner.size[0], side : side + inner.size[1]]
        target += part.reshape(target.shape)
    return out.reshape(batch, whole.taps, filters, -1)


def widen(xp: Any, kernel: Tensor, window: Window, wider: Window) -> Tensor:
    batch, _, *rest = kernel.shape
    top, left = (wider.before[a] - window.before[a] for a in (0, 1))
    out = xp.zeros((batch, window.channels, *wider.size, *rest))
    target = out[:, :, top : top + window.size[0], left : left + window.size[1]]
    target[...] = kernel.reshape(target.shape)
    return out.reshape(batch, wider.taps, *rest)


def from_diagonal(xp: Any, values: Tensor, channels: int) -> Tensor:
    """A diagonal as a kernel whose window is one pixel."""
    return xp.eye(channels)[:, :, None] * values.reshape(len(values), 1, channels, -1)


def to_matrix(xp: Any, kernel: Tensor, window: Window) -> Tensor:
    batch, _, filters, _ = kernel.shape
    numbers = xp.arange(1.0, window.columns + 1).reshape(1, -1, 1)
    columns = unfold(xp, numbers, window)[0, :, 0].astype("int64")
    places = columns.shape[1]
    out = xp.zeros((batch, filters, places, window.columns + 1))  # Column 0 takes the overhang.
    out[:, :, xp.arange(places), columns] = kernel.swapaxes(1, 2)
    return xp.ascontiguousarray(out[..., 1:]).reshape(batch, filters * places, -1)
