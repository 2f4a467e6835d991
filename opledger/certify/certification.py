"""Bounding the margins of many inputs, and deciding which are certified."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from opledger.certify.batches import in_batches
from opledger.certify.compiler import Program
from opledger.certify.evaluation import Evaluation
from opledger.certify.examples import Examples
from opledger.certify.network import Network, margin_matrices
from opledger.certify.plan import Plan
from opledger.certify.runtime.lazy import Array
from opledger.certify.runtime.tape import Tape
from opledger.graph.operators.machine import NUMPY, Machine
from opledger.storage.robustness import Outcome

Progress: TypeAlias = Callable[[int], object]
"""Is told how many more inputs are done."""


class Margins:
    """Bounds on `y[label] - y[j]` for each other class `j`, planned once for any inputs.

    Without `rounding` they are bounds in exact arithmetic, as other tools give, and prove nothing.
    """

    def __init__(
        self,
        program: Program,
        network: Network,
        ends: Sequence[str] = ("lower",),
        rounding: bool = True,
        machine: Machine = NUMPY,
    ) -> None:
        plan = Plan(program, network, rounding)
        self.tape = Tape(plan.inputs, [plan.bound(end) for end in ends], machine)
        self._classes, self._ends = network.classes, len(ends)

    def __call__(
        self, examples: Examples, progress: Progress = int, threads: int | None = None
    ) -> Array:
        """As (end, input, other class)."""
        bounds = np.empty((self._ends, len(examples), self._classes - 1))

        def work(rows: slice) -> int:
            margins = margin_matrices(examples.labels[rows], self._classes)
            bounds[:, rows] = np.stack(self.tape(*examples.box(rows), margins))[..., 0]
            return len(margins)

        for done in in_batches(self.tape, len(examples), work, threads):
            progress(done)
        return bounds


class Decision(NamedTuple):
    outcome: Outcome
    label: int
    predicted: int
    margin: float | None
    """The least that the label's score leads by, anywhere in the box. None if there is no bound."""


def certify(
    program: Program,
    network: Network,
    examples: Examples,
    machine: Machine = NUMPY,
    progress: Progress = int,
) -> list[Decision]:
    scores = Evaluation(network, machine).scores
    batches = in_batches(scores, len(examples), lambda rows: scores(examples.points[rows])[0])
    predicted = np.concatenate([each[..., 0].argmax(1) for each in batches])
    right = predicted == examples.labels
    progress(int((~right).sum()))
    rest = replace(examples, points=examples.points[right], labels=examples.labels[right])
    least = np.full(len(examples), np.nan)
    least[right] = Margins(program, network, machine=machine)(rest, progress)[0].min(1)
    return [
        _decision(*each)
        for each in zip(examples.labels.tolist(), predicted.tolist(), least.tolist(), strict=True)
    ]


def _decision(label: int, predicted: int, margin: float) -> Decision:
    if label != predicted:
        return Decision(Outcome.MISCLASSIFIED, label, predicted, None)
    if not np.isfinite(margin):
        return Decision(Outcome.NOT_CERTIFIED, label, predicted, None)
    outcome = Outcome.CERTIFIED if margin > 0 else Outcome.NOT_CERTIFIED
    return Decision(outcome, label, predicted, margin)
