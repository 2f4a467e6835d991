"""Finding the first row of a device's log that its declaration does not allow."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opledger.findings import Finding
from opledger.graph.declaration import Declaration
from opledger.graph.profile import trains
from opledger.storage.drain import Ints
from opledger.storage.rows import BLOCKS_PER_OP, Phase
from opledger.storage.segment import Segment
from opledger.summaries.declared.flow import DYNAMIC, OUTSIDE, Flow
from opledger.summaries.declared.forms import Forms, describe, form_at
from opledger.summaries.declared.rows import NO_REGION, Sorted, Sorter
from opledger.summaries.declared.steps import Matcher, Miss, Pattern


class _Fault(NamedTuple):
    row: int
    code: str
    problem: str


class Checker:
    """Is fed one device's segments in order. Its memory does not grow with the log."""

    def __init__(self, declaration: Declaration, rank: int = 0) -> None:
        self.finding: Finding | None = None
        self._declaration = declaration
        self._rank = rank
        forms, regions = Forms(), [region.module for region in declaration.regions]
        training = any(trains(step.graph) for step in declaration.steps)
        self._matcher = Matcher(declaration.steps, forms)
        self._sorter = Sorter(forms, self._matcher.pairs(), regions, training)
        self._flow = Flow(2 * max(len(step.graph.nodes) for step in declaration.steps))
        self._outside = 0
        self._spent = [(0, 0)] * len(regions)
        """For each region, the last step in which it ran and its FLOPs there."""
        self._next = 0

    @property
    def steps(self) -> int:
        """How many steps have been completed, if there is no finding."""
        return self._matcher.steps

    def feed(self, segment: Segment) -> Finding | None:
        """The first divergence so far. Once there is one, nothing more is checked."""
        assert segment.first == self._next, "segments must come in order"
        self._next += len(segment)
        if self.finding or not len(segment):
            return self.finding
        rows = self._sorter.sort(segment)
        steps, start, matched = self._matcher.steps, self._matcher.start, self._flow.matched
        ends, _, miss, _ = self._matcher.advance(self._flow.follow(segment, rows))
        # A step's last row is still part of it, and the rows after it belong to the next.
        last_rows = rows.rows[ends - 1 - matched]
        step = steps + np.searchsorted(last_rows, np.arange(len(segment)))

        # But a region's backward and optimizer ops finish a step if the next has not begun.
        before = matched + np.searchsorted(rows.rows, np.arange(len(segment)))
        between = before == np.append(start, ends)[step - steps]
        step -= (
            between & (step > 0) & (rows.region != NO_REGION) & ~segment.phase.where(Phase.FORWARD)
        )

        faults = [
            *self._over_outside(segment, rows, step),
            *self._over_regions(segment, rows, step),
        ]
        if miss:
            row = int(rows.rows[self._matcher.start + miss.position - matched])
            faults.append(_divergence(segment, row, miss))
        if faults:
            row, code, problem = min(faults)
            module = segment.module.at(row)
            message = (
                f"Rank {self._rank} left its declaration at op {segment.first + row:,}"
                f"{f' of {module}' * bool(module)}, in step {int(step[row]) + 1:,}: {problem}."
            )
            self.finding = Finding(code, message, (self._rank,))
        return self.finding

    def _over_outside(self, segment: Segment, rows: Sorted, step: Ints) -> Iterator[_Fault]:
        outside = rows.region == NO_REGION
        outside[rows.rows] = False
        chosen = np.flatnonzero(outside & (segment.flops > 0))
        if not len(chosen):
            return
        budget, per_step = int(self._declaration.outside), int(self._declaration.per_step)
        largest = self._outside + budget + per_step * (int(step.max()) + 1)
        spent = _running(segment.flops[chosen], largest) + self._outside
        allowed = (step[chosen] + 1).astype(spent.dtype) * per_step + budget
        self._outside = int(spent[-1])
        for at in np.flatnonzero(spent > allowed)[:1]:
            problem = (
                f"{describe(form_at(segment, chosen[at]))} brings the work outside the steps to "
                f"{int(spent[at]):,} FLOPs, and {int(allowed[at]):,} are declared so far"
            )
            yield _Fault(int(chosen[at]), "outside-budget", problem)

    def _over_regions(self, segment: Segment, rows: Sorted, step: Ints) -> Iterator[_Fault]:
        for number, region in enumerate(self._declaration.regions):
            chosen = np.flatnonzero(rows.region == number)
            if not len(chosen):
                continue
            last, before = self._spent[number]
            steps = np.maximum.accumulate(np.maximum(step[chosen], last))
            flops = segment.flops[chosen]
            running = _running(flops, before + int(region.flops))
            spent = running - (running - flops)[np.searchsorted(steps, steps)]
            spent[steps == last] += before
            self._spent[number] = int(steps[-1]), int(spent[-1])
            for at in np.flatnonzero(spent > int(region.flops))[:1]:
                problem = (
                    f"{describe(form_at(segment, chosen[at]))} brings the region {region.module} "
                    f"to {int(spent[at]):,} FLOPs in one step, "
                    f"and {int(region.flops):,} are declared"
                )
                yield _Fault(int(chosen[at]), "region-budget", problem)


def _running(flops: Ints, headroom: int) -> NDArray[Any]:
    """Running totals, as Python's integers if they could pass 2^63 with `headroom` added."""
    fits = int(flops.max()) * len(flops) + headroom < 1 << 63
    return np.cumsum(flops if fits else flops.astype(object))


def _divergence(segment: Segment, row: int, miss: Miss) -> _Fault:
    pattern, position, read = miss.pattern, miss.position, miss.read
    node, actual = pattern.step.graph.nodes[position], form_at(segment, row)
    if actual != node.form:
        problem = f"node {node.name} declares {describe(node.form)}, and {describe(actual)} ran"
        return _Fault(row, "undeclared-op", problem)
    if read is None:
        reads = segment.offsets[row + 1] - segment.offsets[row]
        wiring = f"{len(node.inputs)} blocks, and it read {reads}"
    elif miss.distance == OUTSIDE and pattern.fixed[pattern.offsets[position] + read]:
        wiring = f"the same weights in every step as input {read + 1}, and it read others"
    else:
        declared = int(pattern.distances[pattern.offsets[position] + read])
        wiring = (
            f"input {read + 1} from {_source(pattern, position, declared)}, "
            f"and it came from {_source(pattern, position, miss.distance)}"
        )
    problem = f"node {node.name}, {describe(actual)}, is declared to read {wiring}"
    return _Fault(row, "undeclared-dataflow", problem)


def _source(pattern: Pattern, position: int, distance: int) -> str:
    if distance in (OUTSIDE, DYNAMIC):
        return "outside the steps" if distance == OUTSIDE else "a dynamic region"
    writer, output = divmod(position * BLOCKS_PER_OP - distance, BLOCKS_PER_OP)
    if writer < 0:
        return f"output {output} of the op {-writer:,} before this step"
    node = pattern.step.graph.nodes[writer]
    return f"output {output} of node {node.name} ({node.op})"
