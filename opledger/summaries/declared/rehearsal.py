"""Making a declaration from the log of a rehearsal: a few steps of the real script."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from opledger.errors import UsageError
from opledger.graph import TensorSpec
from opledger.graph.dag import MAX_NODES, Graph, Input, Node, check_size
from opledger.graph.declaration import MAX_STEPS, Declaration, Region, Step
from opledger.graph.rule import tensors
from opledger.storage.drain import Ints
from opledger.storage.rows import BLOCKS_PER_OP, Phase
from opledger.storage.segment import Segment, Words
from opledger.summaries.declared.checker import Checker
from opledger.summaries.declared.flow import DYNAMIC, OUTSIDE, Flow, Ops, joined, offsets_of
from opledger.summaries.declared.forms import Forms
from opledger.summaries.declared.rows import NO_REGION, START, Sorter, candidates
from opledger.summaries.declared.steps import Matcher, Progress

MAX_OPS = 10_000_000
"""How many ops a rehearsal may have, over all of its devices."""

LEAST_STEPS = 3
"""An optimizer sets itself up in the first step, and the second reads what that wrote."""

_UNSIZED = TensorSpec("uint8", (0,))

_WEIGHTS = ("weight", "mat2")
"""The arguments as which layers take their weights. Data that a rehearsal reuses is not fixed."""

_NOT_COMPUTED = (
    "Ops on meta or fake tensors are not recorded: to declare a run without computing, use "
    "`opledger.declare_training_step`."
)


class _Log(NamedTuple):
    """One device's matched ops. `outside[i]` is the FLOPs of outside rows just before op `i`."""

    ops: Ops
    phases: np.ndarray
    modules: np.ndarray
    outside: np.ndarray


def declare(
    logs: Iterable[Iterable[Segment]],
    dynamic: Mapping[str, int] | None = None,
    outside: int | None = None,
    per_step: int | None = None,
) -> Declaration:
    """Declare every kind of step that the devices ran. `logs` holds each one's segments.

    `dynamic` gives modules whose ops may vary, with their budgets for a step. The budgets `outside`
    and `per_step` default to the least that the rehearsal itself needs.
    """
    held = _load(logs)
    regions = tuple(Region(module, Decimal(flops)) for module, flops in (dynamic or {}).items())
    patterns = [region.module for region in regions]
    segments = [segment for log in held for segment in log]
    trains = any(s.phase.counts().keys() & {Phase.BACKWARD, Phase.OPTIMIZER} for s in segments)
    found = {
        n for s in segments for n in np.unique(candidates(s, patterns, trains).region).tolist()
    }
    for number, pattern in enumerate(patterns):
        if number not in found:
            names = sorted({name for s in segments for name in s.module.words if name})
            raise UsageError(f"No op ran in region {pattern}. Modules: {', '.join(names[:20])}.")

    forms, pairs = _declared_forms(held, patterns, trains)
    read = [_read(log, Sorter(forms, pairs, patterns, trains)) for log in held]
    steps, progress = _find_steps(read, forms, trains)
    uses = Counter(kind for each in progress for kind in each.kinds.tolist())
    if trains and max(len(each.ends) for each in progress) < LEAST_STEPS:
        if all((log.phases == Phase.OPTIMIZER.value).all() for log in read):
            raise UsageError(f"The rehearsal has no forward or backward pass. {_NOT_COMPUTED}")
        raise UsageError(f"Rehearse at least {LEAST_STEPS} steps: the first two often differ.")
    if not trains:
        steps = [_with_fixed(step, kind, read, progress) for kind, step in enumerate(steps)]
    kinds = sorted(uses, key=lambda kind: (steps[kind].first, -uses[kind], -kind))

    costs = [_costs(log, each.ends) for log, each in zip(read, progress, strict=True)]
    if per_step is None:
        usual = (
            cost[1:-1][each.kinds[1:] == kinds[0]]
            for cost, each in zip(costs, progress, strict=True)
        )
        per_step = max(min(cost, default=0) for cost in usual)
    if outside is None:
        outside = max(0, *(max(np.cumsum(cost - per_step)) for cost in costs))
    declaration = Declaration(
        tuple(steps[kind] for kind in kinds), regions, Decimal(outside), Decimal(per_step)
    )
    for rank, log in enumerate(held):
        checker = Checker(declaration, rank)
        if finding := next(filter(None, map(checker.feed, log)), None):
            raise UsageError(f"The rehearsal itself would fail. {finding.message}")
    return declaration


def _load(logs: Iterable[Iterable[Segment]]) -> list[list[Segment]]:
    held: list[list[Segment]] = []
    ops = 0
    for log in logs:
        held.append([])
        for segment in filter(len, log):
            held[-1].append(segment)
            if (ops := ops + len(segment)) > MAX_OPS:
                raise UsageError(f"A rehearsal may have {MAX_OPS:,} ops. Run fewer steps.")
    return held


def _column(column: Words, rows: Ints) -> np.ndarray:
    return np.array(column.words, object)[column.which[rows]]


def _declared_forms(
    logs: list[list[Segment]], regions: list[str], trains: bool
) -> tuple[Forms, set[tuple[int, int]]]:
    """The forms of the steps, and which follows which.

    An optional row is logging if no backward pass follows it, or if only the first step has it.
    """
    seen, declared = Forms(), Forms()
    pairs: set[tuple[int, int]] = set()
    for log in filter(None, logs):
        parts = []
        for segment in log:
            rows, optional, _ = candidates(segment, regions, trains)
            phases = _column(segment.phase, rows)
            parts.append((seen.of(segment, rows, learn=True), optional, phases))
        numbers, optional, phases = map(np.concatenate, zip(*parts, strict=True))
        places = np.arange(len(optional))
        latest = np.maximum.accumulate(np.where(optional, -1, places))
        kept = ~optional | ((latest >= 0) & (phases[latest] == Phase.FORWARD.value))
        own = np.zeros(len(seen.forms), np.int64)
        for number in np.unique(numbers[kept]).tolist():
            own[number] = declared.add(seen.forms[number])
        closing = (phases == phase.value for phase in (Phase.OPTIMIZER, Phase.BACKWARD))
        first_end = next((int(rows.argmax()) for rows in closing if rows.any()), 0)
        order = np.append(START, own[numbers[kept]])
        usual = (~optional | (places >= first_end))[kept]
        pairs.update(zip(order[:-1][usual].tolist(), order[1:][usual].tolist(), strict=True))
    if not declared.forms:
        raise UsageError(
            f"The rehearsal has no step: no module ran outside the dynamic regions. {_NOT_COMPUTED}"
        )
    return declared, pairs


def _with_fixed(step: Step, kind: int, logs: list[_Log], progress: list[Progress]) -> Step:
    """Fix the weights from outside that were the same each time that a device took this step."""
    nodes = step.graph.nodes
    names = np.array([name for node in nodes for name in node.inputs], object)
    fixed, repeated = set(), False
    for node in nodes:
        operands = [name for name, value in node.args.items() for _ in tensors((value,))]
        if len(operands) == len(node.inputs):
            fixed |= {b for name, b in zip(operands, node.inputs, strict=True) if name in _WEIGHTS}
    for log, each in zip(logs, progress, strict=True):
        starts = offsets_of(log.ops.reads)[each.ends[each.kinds == kind] - len(nodes)]
        reads = starts[:, None] + np.arange(len(names))
        blocks = log.ops.blocks[reads]
        varies = (blocks != blocks[:1]) | (log.ops.distances[reads] != OUTSIDE)
        fixed -= set(names[varies.any(axis=0)])
        repeated |= len(starts) > 1
    return replace(step, fixed=tuple(sorted(fixed))) if repeated else step


def _read(log: list[Segment], sorter: Sorter) -> _Log:
    flow = Flow(2 * MAX_NODES)
    ops, phases, modules = [], [np.zeros(0, object)], [np.zeros(0, object)]
    totals, total = [np.zeros(1, object)], 0
    for segment in log:
        rows = sorter.sort(segment)
        ops.append(flow.follow(segment, rows))
        phases.append(_column(segment.phase, rows.rows))
        modules.append(_column(segment.module, rows.rows))
        flops = np.where(rows.region == NO_REGION, segment.flops, 0).astype(object)
        flops[rows.rows] = 0
        running = total + np.cumsum(flops)
        totals.append(running[rows.rows])
        total = running[-1]
    outside = np.diff(np.concatenate([*totals, np.array([total], object)]))
    return _Log(joined(ops), np.concatenate(phases), np.concatenate(modules), outside)


def _costs(log: _Log, ends: Ints) -> np.ndarray:
    """The outside FLOPs up to the end of each step from that of the last, and those that follow."""
    running = np.concatenate((np.zeros(1, object), np.cumsum(log.outside)))
    return np.diff(running[[0, *ends.tolist(), -1]])


def _find_steps(
    logs: Sequence[_Log], forms: Forms, trains: bool
) -> tuple[list[Step], list[Progress]]:
    """Add the first step that does not match, until all do."""
    cuts = [_cuts(log) for log in logs]
    steps: list[Step] = []
    while True:
        progress = [Matcher(steps, forms).advance(log.ops) for log in logs]
        rank = next((rank for rank, each in enumerate(progress) if each.stuck), None)
        if rank is None:
            return steps, progress
        if len(steps) == MAX_STEPS:
            raise UsageError(
                f"The rehearsal has more than {MAX_STEPS} kinds of step. Pad its batches to a few "
                "shapes, or declare the modules that vary as dynamic regions."
            )
        previous, start = [0, 0, *progress[rank].ends.tolist()][-2:]
        end = int(cuts[rank][np.searchsorted(cuts[rank], start, "right")])
        steps.append(_step(logs[rank], forms, previous, start, end, first=trains and not start))


def _cuts(log: _Log) -> Ints:
    """Where steps end: after the optimizer, or the backward pass, or where no data crosses."""
    count = len(log.phases)
    for phase in (Phase.OPTIMIZER, Phase.BACKWARD):
        if (closing := log.phases == phase.value).any():
            return np.append(np.flatnonzero(closing[:-1] & ~closing[1:]) + 1, count)
    readers = np.repeat(np.arange(count), log.ops.reads)
    inner = log.ops.distances > 0
    earliest = np.arange(count)
    writers = readers[inner] + -log.ops.distances[inner] // BLOCKS_PER_OP
    np.minimum.at(earliest, readers[inner], writers)
    reach = np.minimum.accumulate(earliest[::-1])[::-1]
    return np.append(np.flatnonzero(reach == np.arange(count)), count)


def _step(log: _Log, forms: Forms, previous: int, start: int, end: int, first: bool) -> Step:
    check_size(end - start)
    ops = log.ops.after(start)
    offsets = offsets_of(ops.reads).tolist()
    inputs: dict[int, Input] = {}
    carried: dict[str, tuple[int, int]] = {}
    dynamic: dict[str, None] = {}
    outputs = [len(forms.forms[number].results) for number in ops.forms[: end - start]]
    reads: list[list[str]] = [[] for _ in outputs]
    for at, names in enumerate(reads):
        span = slice(offsets[at], offsets[at + 1])
        operands = list(tensors(tuple(forms.forms[ops.forms[at]].args.values())))
        sources = zip(ops.distances[span].tolist(), ops.blocks[span].tolist(), strict=True)
        for read, (distance, block) in enumerate(sources):
            writer, output = divmod(at * BLOCKS_PER_OP - distance, BLOCKS_PER_OP)
            if distance > OUTSIDE and writer >= 0:
                outputs[writer] = max(outputs[writer], output)
                names.append(f"{writer}.{output}")
                continue
            spec = operands[read] if len(operands) == ops.reads[at] else _UNSIZED
            name = inputs.setdefault(block, Input(f"input{len(inputs)}", spec)).name
            names.append(name)
            if distance == DYNAMIC:
                dynamic[name] = None
            elif distance > OUTSIDE and start + writer >= previous:
                carried[name] = -writer, output

    nodes = []
    for at, names in enumerate(reads):
        form, module = forms.forms[ops.forms[at]], log.modules[start + at]
        phase: Any = log.phases[start + at]
        blocks = tuple(f"{at}.{output + 1}" for output in range(outputs[at]))
        name = f"{at}@{module}" if module else str(at)
        nodes.append(
            Node(name, form.op, dict(form.args), form.results, tuple(names), blocks, {}, phase)
        )
    used = {name for names in reads for name in names}
    unread = tuple(block for node in nodes for block in node.outputs if block not in used)
    return Step(Graph(tuple(inputs.values()), tuple(nodes), unread), carried, tuple(dynamic), first)
