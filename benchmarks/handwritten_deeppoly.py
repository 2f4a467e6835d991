"""DeepPoly written by hand in PyTorch, for chains of dense and convolutional layers with ReLU.

It is what the compiled one is timed against. Like auto_LiRPA it batches inputs and keeps the rows
of a convolution as patches. It splits no signs at affine layers, and takes one `abs` at a ReLU.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from opledger.certify.network import Affine, Filters, Network


class Layer(NamedTuple):
    """An affine layer. A convolution has the shape of the image that it takes."""

    weight: Tensor
    bias: Tensor
    image: tuple[int, ...] | None = None
    places: tuple[int, ...] = ()
    stride: int = 1
    padding: int = 0


class Relaxation(NamedTuple):
    """The mean and half the difference of the upper and lower lines, and half the intercept."""

    slope: Tensor
    spread: Tensor
    offset: Tensor


def layers_of(network: Network) -> list[Layer]:
    layers = []
    for layer in network.layers:
        if isinstance(layer, Affine):
            (weights,), bias = layer.weights.values(), torch.tensor(layer.bias)
            if isinstance(weights, Filters):
                channels, image, _, (stride, _), (padding, _), places = weights.window
                taps = torch.tensor(weights.taps)
                layers.append(Layer(taps, bias, (channels, *image), places, stride, padding))
            else:
                matrix = torch.tensor(weights)
                layers.append(Layer(matrix if matrix.ndim == 2 else matrix.diag(), bias))
    return layers


@torch.inference_mode()
def deeppoly(layers: list[Layer], lower: Tensor, upper: Tensor, margins: Tensor) -> Tensor:
    """The lower and upper margins, as (end, input, other class)."""
    box, relus = ((upper + lower) / 2, (upper - lower) / 2), []
    for depth, layer in enumerate(layers):
        if depth == len(layers) - 1:
            layer = Layer(margins @ layer.weight, margins @ layer.bias)
        substitute = _patches if layer.image else _rows
        low, high = substitute(layer, layers[:depth], relus, *box)
        undecided = (low < 0) & (high > 0)
        above = torch.where(undecided, high / (high - low), (low >= 0).double())
        below, offset = (high > -low).double(), torch.where(undecided, -low * above / 2, 0)
        relus.append(Relaxation((above + below) / 2, (above - below) / 2, offset))
    return torch.stack([low, high])


def _dot(rows: Tensor, vectors: Tensor) -> Tensor:
    if rows.ndim == 2:
        return vectors @ rows.T
    return (vectors[:, None] @ rows.mT)[:, 0]


def _rows(
    top: Layer, layers: list[Layer], relus: list[Relaxation], centre: Tensor, radius: Tensor
) -> list[Tensor]:
    ends = []
    for sign in (-1, 1):
        rows, constant = top.weight, top.bias
        for layer, relu in zip(layers[::-1], relus[::-1], strict=True):
            size = rows.abs()
            constant = constant + _dot(rows, relu.offset) + sign * _dot(size, relu.offset)
            rows = (rows * relu.slope[:, None]).addcmul_(size, relu.spread[:, None], value=sign)
            constant = constant + rows @ layer.bias
            if layer.image:
                images = rows.view(-1, len(layer.weight), *layer.places)
                rows = torch.nn.grad.conv2d_input(
                    (len(images), *layer.image), layer.weight, images, layer.stride, layer.padding
                ).view(*rows.shape[:2], -1)
            else:
                rows = rows @ layer.weight
        middle = constant + _dot(rows, centre)
        ends.append(middle + sign * _dot(rows.abs_() if layers else rows.abs(), radius))
    return ends


def _seen(vector: Tensor, image: Any, size: int, stride: int, padding: int) -> Tensor:
    taps = functional.unfold(vector.view(-1, *image), size, 1, padding, stride)
    return taps.mT.contiguous()[:, :, None]


def _weigh(patches: Tensor, taps: Tensor) -> Tensor:
    if patches.shape[1] == 1:
        return taps[:, :, 0] @ patches[0, 0].T
    return (taps @ patches.mT)[:, :, 0]


def _patches(
    top: Layer, layers: list[Layer], relus: list[Relaxation], centre: Tensor, radius: Tensor
) -> list[Tensor]:
    """Patches are (input, place, filter, tap), with one input and place while they are shared."""
    batch, filters, places = len(centre), len(top.weight), top.places[0] * top.places[1]
    ends = []
    for sign in (-1, 1):
        patches, constant = top.weight.view(1, 1, filters, -1), top.bias.view(filters, -1).T
        image, size, stride, padding = top.image, top.weight.shape[2], top.stride, top.padding

        for layer, relu in zip(layers[::-1], relus[::-1], strict=True):
            window = image, size, stride, padding
            slope, spread, offset = (_seen(each, *window) for each in relu)
            sizes = patches.abs()
            constant = constant + _weigh(patches, offset) + sign * _weigh(sizes, offset)
            patches = (patches * slope).addcmul_(sizes, spread, value=sign)
            bias = layer.bias.view(image[0], -1)[:, 0].repeat_interleave(size**2)
            constant = constant + patches @ bias
            wider = functional.conv_transpose2d(
                patches.view(-1, image[0], size, size), layer.weight, stride=layer.stride
            )
            patches, image, size = (
                wider.view(batch, places, filters, -1),
                layer.image,
                wider.shape[2],
            )
            stride, padding = stride * layer.stride, padding * layer.stride + layer.padding
        window = image, size, stride, padding
        middle = constant + _weigh(patches, _seen(centre, *window))
        ends.append(
            (middle + sign * _weigh(patches.abs(), _seen(radius, *window))).mT.reshape(batch, -1)
        )
    return ends
