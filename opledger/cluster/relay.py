"""The tree of Ray tasks between the coordinator and the notaries.

Answers merge on each machine first and then up the tree, so that each process has few peers.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import groupby
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from opledger.summaries import Devices, Errand, merge
from opledger.summaries.tree import FANOUT

_CHUNK = 256
"""Proofs of work that are worth a task of their own."""


class _Child(NamedTuple):
    """An actor, or the object that lists the children of a relay."""

    ranks: range
    machine: str
    target: Any


def relayed(
    actors: Sequence[Any], machines: Sequence[str], term: int, fanout: int = FANOUT
) -> Devices:
    """Reach actors that have `call(errand, term)`, given by rank with the id of each one's node.

    A rank whose actor is None is left out.
    """
    level = [
        _Child(range(rank, rank + 1), machine, actor)
        for rank, (actor, machine) in enumerate(zip(actors, machines, strict=True))
        if actor is not None
    ]
    if len(set(machines)) > 1:
        by_machine = groupby(level, lambda child: child.machine)
        level = [relay for _, local in by_machine for relay in _relays(list(local), fanout)]
    while len(level) > fanout:
        level = _relays(level, fanout)
    return Devices(partial(_send, level, term))


def _relays(children: list[_Child], fanout: int) -> list[_Child]:
    groups = [children[at : at + fanout] for at in range(0, len(children), fanout)]
    return [
        _Child(range(group[0].ranks.start, group[-1].ranks.stop), group[0].machine, ray.put(group))
        for group in groups
    ]


def _send(children: list[_Child], term: int, errand: Errand) -> Any:
    errands = errand.split([child.ranks for child in children])
    return reduce(merge, ray.get(list(map(partial(_start, term), children, errands))))


def _start(term: int, child: _Child, errand: Errand) -> Any:
    if not isinstance(child.target, ray.ObjectRef):
        return child.target.call.remote(errand, term)
    there = NodeAffinitySchedulingStrategy(child.machine, soft=True)
    return _relay.options(scheduling_strategy=there).remote(child.target, term, errand)


# An errand changes its devices, so it must not be tried again.
_relay: Any = ray.remote(num_cpus=0, max_retries=0)(_send)


def _map(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return list(map(function, items))


def spread(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`map`, in tasks across the cluster if there is much to do."""
    if len(items) <= _CHUNK:
        return _map(function, items)
    size = -(-len(items) // FANOUT)
    task: Any = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(spread)
    parts = [task.remote(function, items[at : at + size]) for at in range(0, len(items), size)]
    return [result for part in ray.get(parts) for result in part]
