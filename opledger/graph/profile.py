"""What a graph would cost and what it would use, worked out without running it."""

from collections import Counter

from msgspec import Struct

from opledger.graph.dag import Graph
from opledger.graph.declaration import Declaration
from opledger.graph.form import Category
from opledger.graph.rule import tensors
from opledger.graph.table import count


class Traffic(Struct, frozen=True):
    """`bytes` is the size of the calls' inputs on one device."""

    calls: int
    bytes: int


class Profile(Struct, frozen=True):
    """`trains` is None where the graph's format does not tell a backward op from a forward one."""

    fingerprint: str
    nodes: int
    flops: int
    flops_by_category: dict[str, int]
    communication: dict[str, Traffic]
    peak_bytes: int
    ops: dict[str, int]
    opaque: dict[str, int]
    dtypes: tuple[str, ...]
    trains: bool | None


def profile(graph: Graph) -> Profile:
    flops = {category.value: 0 for category in Category}
    opaque: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    sent: Counter[str] = Counter()
    dtypes = {spec.dtype for spec in graph.specs.values()}
    for node in graph.nodes:
        counted, operands = count(node.form), list(tensors(tuple(node.args.values())))
        flops[counted.category] += counted.flops
        dtypes.update(spec.dtype for spec in operands)
        if counted.category is Category.OPAQUE:
            opaque[node.op] += 1
        elif counted.category is Category.COMMUNICATION:
            calls[node.op] += 1
            sent[node.op] += sum(spec.bytes for spec in operands)
    return Profile(
        fingerprint=graph.fingerprint,
        nodes=len(graph.nodes),
        flops=sum(flops.values()),
        flops_by_category=flops,
        communication={op: Traffic(calls[op], sent[op]) for op in sorted(calls)},
        peak_bytes=peak_bytes(graph),
        ops=dict(Counter(node.op for node in graph.nodes).most_common()),
        opaque=dict(opaque.most_common()),
        dtypes=tuple(sorted(dtypes)),
        trains=trains(graph),
    )


def step_profiles(planned: Graph | Declaration) -> list[Profile]:
    """One for each kind of step, the usual one first. A plain graph is one step."""
    if isinstance(planned, Graph):
        return [profile(planned)]
    return [profile(step.graph) for step in planned.steps]


def trains(graph: Graph) -> bool | None:
    phases = {node.phase for node in graph.nodes}
    if phases & {"backward", "optimizer"} or any("_backward" in node.op for node in graph.nodes):
        return True
    return None if "unknown" in phases else False


def peak_bytes(graph: Graph) -> int:
    """The most memory held at once when the nodes run in order and the inputs stay.

    Each result has a buffer until its last use, except that of an op which works in place.
    """
    owners: dict[str, str] = {}
    last_use: dict[str, int] = {}
    for at, node in enumerate(graph.nodes):
        if node.op.endswith("_") and not node.op.endswith("__") and node.inputs:
            owners |= dict.fromkeys(node.outputs, owners.get(node.inputs[0], node.inputs[0]))
        for block in (*node.inputs, *node.outputs):
            last_use[owners.get(block, block)] = at
    for block in graph.outputs:
        last_use[owners.get(block, block)] = len(graph.nodes)

    held = peak = sum(given.spec.bytes for given in graph.inputs)
    freed: Counter[int] = Counter()
    for at, node in enumerate(graph.nodes):
        for block, spec in zip(node.outputs, node.results, strict=False):
            if block not in owners:
                held += spec.bytes
                freed[last_use[block]] += spec.bytes
        peak = max(peak, held)
        held -= freed[at]
    return peak
