"""Samples of convolutions and of their gradients, each as a product of gathered windows.

Tap `t` joins place `p` of the *map*, which a plain convolution makes, with place
`p * stride - padding + t * dilation` of the *image*. A transposed one goes the other way.
"""

from math import prod
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opledger.recorder.pytorch.spot.cut import (
    LONGEST,
    Cut,
    Named,
    Plan,
    declared_precision,
    side,
    spaced,
)

_PLACES = 16
_ALL: Any = slice(None)


class _Convolution:
    def __init__(self, named: Named, random: Random) -> None:
        self._weight, self._random = named["weight"], random
        self._kernel = self._weight.shape[2:]
        self._steps = [
            np.broadcast_to(named[name], len(self._kernel))
            for name in ("stride", "padding", "dilation")
        ]
        self._group = random.randrange(named["groups"])
        self._sizes = len(self._weight) // named["groups"], self._weight.shape[1]

    def apply(self, given: Tensor, result: Tensor, to_map: bool, bias: Tensor | None = None) -> Cut:
        """From an image to a map, or back."""
        random, item = self._random, self._random.randrange(len(given))
        filters = self._weight[self._channels(0)]
        filters = filters if to_map else filters.transpose(0, 1)
        chosen = spaced(random, len(filters))
        sources, targets = self._channels(int(to_map)), self._channels(int(not to_map))
        area = prod(result.shape[2:])
        places = np.array(
            np.unravel_index(range(area)[spaced(random, area, _PLACES)], result.shape[2:])
        )
        windows = self._windows(given[item, sources], places, to_map)
        entries = result[item, targets][chosen][(_ALL, *_indices(places, given))]
        operands = (
            filters[chosen].flatten(1),
            windows.transpose(1, 2).flatten(0, 1),
            None if bias is None else bias[targets][chosen, None],
            _largest(given[item], filters),
        )
        # Without oneDNN or cuDNN, what each tap gives is added in the result's format.
        stages = 1 if to_map and len(self._kernel) < 3 else prod(self._kernel)
        return Cut(
            "convolution", declared_precision(given, result, "conv", stages), operands, entries
        )

    def weight_gradient(self, image: Tensor, map_: Tensor, result: Tensor) -> Cut:
        random = self._random
        tap: list[Any] = [random.randrange(size) for size in self._kernel]
        in_map: list[Any] = []
        in_image: list[Any] = []
        sizes = zip(
            tap, map_.shape[2:], image.shape[2:], *map(np.ndarray.tolist, self._steps), strict=True
        )
        for at, places, pixels, stride, padding, dilation in sizes:
            shift = at * dilation - padding
            first = max(-(shift // stride), 0)
            count = max(min(places, (pixels - 1 - shift) // stride + 1) - first, 0)
            in_map.append(slice(first, first + count))
            in_image.append(slice(first * stride + shift, (first + count) * stride + shift, stride))
        rows, columns = (
            spaced(random, n, side(map_.numel() // map_.shape[1])) for n in self._sizes
        )
        a = map_[(_ALL, self._channels(0), *in_map)][:, rows].transpose(0, 1)
        b = image[(_ALL, self._channels(1), *in_image)][:, columns].movedim(1, -1)
        operands = (
            a.flatten(1),
            b.flatten(0, -2),
            None,
            _largest(map_[:, self._channels(0)][:, rows], image[:, self._channels(1)][:, columns]),
        )
        precision = declared_precision(image, result, "conv", stages=len(image))
        return Cut(
            "convolution", precision, operands, result[self._channels(0)][(rows, columns, *tap)]
        )

    def _channels(self, axis: int) -> slice:
        """This group's channels in the map for 0, and in the image for 1."""
        return slice(self._group * self._sizes[axis], (self._group + 1) * self._sizes[axis])

    def _windows(self, source: Tensor, places: Any, to_map: bool) -> Tensor:
        """What each tap sees from each place, as (channel, place, tap)."""
        stride, padding, dilation = (each[:, None, None] for each in self._steps)
        shifts = np.indices(self._kernel).reshape(len(self._kernel), 1, -1) * dilation - padding
        rest: Any
        if to_map:
            seen, rest = places[..., None] * stride + shifts, 0
        else:
            seen, rest = np.divmod(places[..., None] - shifts, stride)
        inside = (rest == 0) & (seen >= 0) & (seen < np.array(source.shape[1:])[:, None, None])
        windows = source[(_ALL, *_indices(seen * inside, source))]
        return windows.where(_indices(inside.all(0)[None], source)[0], 0)


def _indices(array: Any, like: Tensor) -> tuple[Tensor, ...]:
    return torch.from_numpy(array).to(like.device, non_blocking=True).unbind()


def _largest(*tensors: Tensor) -> Tensor:
    return torch.stack([tensor.abs().amax() for tensor in tensors])


def _forward(named: Named, result: Tensor, random: Random) -> Cut:
    convolution = _Convolution(named, random)
    return convolution.apply(named["input"], result, not named["transposed"], named["bias"])


def _backward(named: Named, results: tuple[Tensor, ...], random: Random) -> Cut:
    convolution, transposed = _Convolution(named, random), named["transposed"]
    given, grad = named["input"], named["grad_output"]
    if random.choice([at for at in (0, 1) if named["output_mask"][at]]) == 0:
        return convolution.apply(grad, results[0], transposed)
    return convolution.weight_gradient(
        *((grad, given) if transposed else (given, grad)), results[1]
    )


def _is_short(named: Named) -> bool:
    map_ = named["input" if named["transposed"] else "grad_output"]
    return bool(map_.numel() <= LONGEST * map_.shape[1])


PLANS = {
    "aten.convolution": Plan(_forward),
    "aten._convolution": Plan(_forward),
    "aten.convolution_backward": Plan(_backward, _is_short),
}
