"""Looking for an input whose values lie outside a certifier's bounds.

Random points stay far from the bounds in many dimensions, so each margin is also pushed both ways
along its gradient. Finding nothing does not prove a certifier sound.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opledger.certify.batches import in_batches
from opledger.certify.certification import Progress
from opledger.certify.compiler import Program
from opledger.certify.evaluation import Evaluation
from opledger.certify.examples import Examples
from opledger.certify.network import Network, margin_matrices
from opledger.certify.plan import Plan
from opledger.certify.runtime.lazy import Array
from opledger.certify.runtime.tape import Tape
from opledger.graph.operators.machine import NUMPY, Machine

SHARES = (1, 1 / 16)
"""Of the radius. In a smaller box a certifier has less slack to hide a mistake in."""
_RANDOM = 8
_RIVALS = 10
_ROUNDS = 3
_TOLERANCE = 1e-12
"""Of a value, for its own rounding. Affine layers have their allowance in the bounds."""


class Counterexample(NamedTuple):
    input: int
    radius: float
    layer: int
    neuron: int
    kind: str
    value: float
    lower: float
    upper: float
    point: Array

    def __str__(self) -> str:
        return (
            f"At a point within {self.radius:g} of input {self.input}, neuron {self.neuron} of "
            f"layer {self.layer} ({self.kind}) is {self.value:.9g}, outside its bounds "
            f"[{self.lower:.9g}, {self.upper:.9g}]."
        )


def find_counterexample(
    program: Program,
    network: Network,
    examples: Examples,
    machine: Machine = NUMPY,
    progress: Progress = int,
) -> Counterexample | None:
    """`progress` hears of each input once for each of `SHARES`."""
    search = _Search(program, network, machine)
    for share in SHARES:
        smaller = replace(examples, radius=examples.radius * share)

        def work(rows: slice, examples: Examples = smaller) -> list[Counterexample | None]:
            return search.among(examples, rows)

        for found in in_batches(search.bounds, len(examples), work):
            if any(found):
                return next(filter(None, found))
            progress(len(found))
    return None


class _Search:
    def __init__(self, program: Program, network: Network, machine: Machine) -> None:
        plan, layers = Plan(program, network), range(len(network.layers))
        ends = [plan.bound(end, layer) for layer in layers for end in ("lower", "upper")]
        self.bounds = Tape(plan.inputs, ends, machine)
        self._network, self._evaluation = network, Evaluation(network, machine)
        for tape in vars(self._evaluation).values():
            tape.prepare()

    def among(self, examples: Examples, rows: slice) -> list[Counterexample | None]:
        margins = margin_matrices(examples.labels[rows], self._network.classes)
        ends = self.bounds(*examples.box(rows), margins)
        return [
            self._around(examples, number, margins[at], [end[at] for end in ends])
            for at, number in enumerate(range(len(examples))[rows])
        ]

    def _around(
        self, examples: Examples, number: int, margins: Array, ends: list[Array]
    ) -> Counterexample | None:
        points = self._points(examples, number, margins)
        *hidden, scores = self._evaluation.layers(points)
        for layer, values in enumerate([*hidden, margins @ scores]):
            lower, upper = ends[2 * layer : 2 * layer + 2]
            with np.errstate(invalid="ignore"):
                excess = np.fmax(lower - values, values - upper) - _TOLERANCE * (1 + abs(values))
            if (excess > 0).any():
                sample, neuron, _ = np.unravel_index(np.nanargmax(excess), excess.shape)
                kind = type(self._network.layers[layer]).__name__.lower()
                place = number, examples.radius, layer, int(neuron)
                return Counterexample(
                    *place,
                    "margin" if layer == len(hidden) else kind,
                    values[sample, neuron].item(),
                    lower[neuron].item(),
                    upper[neuron].item(),
                    points[sample].reshape(self._network.shape),
                )
        return None

    def _points(self, examples: Examples, number: int, margins: Array) -> Array:
        centre, (low, high) = examples.points[number][None], examples.box(number)
        shares = np.random.default_rng(number).random((_RANDOM, *low.shape))
        inside = np.clip(low + shares * (high - low), low, high)
        points = [centre, inside, np.where(shares < 0.5, low, high)]
        closest = np.argsort((margins @ self._evaluation.scores(centre)[0][0])[:, 0])[:_RIVALS]
        directions = np.concatenate([margins[closest], -margins[closest]])[:, None]
        corners = centre.repeat(len(directions), 0)
        for _ in range(_ROUNDS):
            (slopes,) = self._evaluation.gradient(corners, directions)
            points.append(corners := np.where(slopes.swapaxes(1, 2) > 0, high, low))
        return np.concatenate(points)
