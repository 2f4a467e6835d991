"""The inputs to certify, their labels, and the box around each."""

import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opledger.certify.network import Network
from opledger.certify.runtime.lazy import Array
from opledger.errors import UsageError


@dataclass(frozen=True)
class Examples:
    points: Array
    """As (input, element, 1)."""
    labels: NDArray[np.int64]
    radius: float
    clip: tuple[float, float] | None

    def __len__(self) -> int:
        return len(self.labels)

    def box(self, rows: Any) -> tuple[Array, Array]:
        """Each end is rounded outwards."""
        points, limits = self.points[rows], self.clip or (-np.inf, np.inf)
        reach = self.radius + (abs(points) + self.radius) * 2.0**-51
        return np.maximum(points - reach, limits[0]), np.minimum(points + reach, limits[1])


def examples_for(
    network: Network,
    inputs: NDArray[Any],
    labels: NDArray[Any],
    radius: float,
    clip: tuple[float, float] | None = None,
) -> Examples:
    if not 0 <= radius < math.inf:
        raise UsageError(f"The radius must be a finite number from 0, not {radius}.")
    if clip and not clip[0] <= clip[1]:
        raise UsageError(f"The range to clip to must go from low to high, not {clip}.")
    points = _points(network, inputs)
    if clip:
        # In the inputs' own precision, or a float32 0.1 would lie outside [0, 0.1].
        low, high = np.array(clip, inputs.dtype if inputs.dtype.kind == "f" else float)
        if points.min() < min(low, clip[0]) or points.max() > max(high, clip[1]):
            raise UsageError(
                f"The inputs range from {points.min():g} to {points.max():g}, which is not within "
                f"the range to clip to, [{clip[0]:g}, {clip[1]:g}]. Scale them as for the model."
            )
        clip = min(clip[0], float(points.min())), max(clip[1], float(points.max()))
    return Examples(points, _labels(network, labels, len(points)), radius, clip)


def _points(network: Network, inputs: NDArray[Any]) -> Array:
    if inputs.dtype.kind not in "buif":
        raise UsageError(f"The inputs must be real numbers, not {inputs.dtype}.")
    size = network.layers[0].size
    wanted = [n for n in network.shape if n != 1]
    given = [[n for n in shape if n != 1] for shape in (inputs.shape[1:], inputs.shape)]
    flat = [size] in given or (wanted == [size] and math.prod(given[0]) == size)
    if not (wanted in given or flat):
        raise UsageError(
            f"The inputs have the shape {list(inputs.shape)}, and the model takes "
            f"[N, {', '.join(map(str, network.shape))}]."
        )
    points = inputs.astype(np.float64).reshape(inputs.size // size, size, 1)
    if not len(points):
        raise UsageError("There are no inputs.")
    if not (finite := np.isfinite(points).all((1, 2))).all():
        raise UsageError(f"Input {finite.argmin()} holds a value that is not finite.")
    return points


def _labels(network: Network, labels: NDArray[Any], count: int) -> NDArray[np.int64]:
    if labels.dtype.kind not in "buif" or labels.size != count:
        raise UsageError(
            f"The labels are {labels.dtype}{list(labels.shape)}. "
            f"Give one class number for each of the {count:,} inputs."
        )
    labels = labels.ravel()
    if not (valid := np.isin(labels, np.arange(network.classes))).all():
        raise UsageError(
            f"Label {valid.argmin()} is {labels[valid.argmin()]}, and the model's classes are "
            f"0 to {network.classes - 1}."
        )
    return labels.astype(np.int64)


def parse_array(data: bytes, name: str) -> NDArray[Any]:
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, MemoryError, OverflowError) as error:
        raise UsageError(f"{name} is not an array of numbers from numpy.save: {error}") from error
