"""Which nodes of an execution trace are ops, in the sense that the recorder gives the word.

Nodes nest, and a convolution appears four times. The one that counts is the outermost that is not
made of other ops. A node gets its id when it starts and is written when it ends, so it contains the
nodes of its thread that have a higher id and come before it. That holds where `ctrl_deps` does not:
a gloo call that ends late takes another op off the observer's stack.
"""

from array import array
from collections.abc import Iterator
from enum import IntEnum, auto
from functools import lru_cache
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opledger.analysis.traces.nodes import ID_BITS, Node
from opledger.analysis.traces.operands import MALFORMED, is_storeless
from opledger.analysis.traces.reading import PHASES
from opledger.analysis.traces.schemas import parse_schema
from opledger.graph import Category
from opledger.graph.table import RULES, find_rule
from opledger.storage.drain import Ints
from opledger.storage.rows import Phase

Mask = NDArray[np.bool_]

_PROCESS, _THREAD, _FIRST_OP = 1, 2, 3
_NO_CALL = (b'"wait"', b'"init"', b'"coalesced"')


class Role(IntEnum):
    LABEL = auto()
    BACKWARD = auto()
    OPTIMIZER = auto()
    PYTHON = auto()
    """The op around it was handed to Python, which ran other ops in its place."""
    # From here on, a node's operands are kept.
    GROUPS = auto()
    COMPILED = auto()
    KERNEL = auto()
    RECORD = auto()
    """A backend's account of a collective."""
    CALL = auto()
    ALLOCATION = auto()
    COUNTED = auto()
    STORELESS = auto()
    """A counted op whose result has no memory. Under `vmap` its shapes are those of one sample."""
    FUSABLE = auto()
    """A composite op with a formula. On some devices it has a kernel of its own."""
    OPAQUE = auto()


_LABELS = {
    "autograd::engine::evaluate_function": Role.BACKWARD,
    "Optimizer.step#": Role.OPTIMIZER,
    "PythonSubclass": Role.PYTHON,
    "PythonDispatchMode": Role.PYTHON,
    "## process_group:init ##": Role.GROUPS,
    "record_param_comms": Role.RECORD,
    "Torch-Compiled Region": Role.COMPILED,
    "CompiledFunction": Role.COMPILED,
    "triton_": Role.KERNEL,
    "aten::": Role.OPAQUE,
}


@lru_cache(1 << 14)
def _role(name: str, schema: str) -> Role:
    if not schema:
        return next((role for start, role in _LABELS.items() if name.startswith(start)), Role.LABEL)
    parsed = parse_schema(schema)
    rule = find_rule(parsed.op)
    if "composite" in parsed.kinds:
        computes = rule and rule in RULES and rule.category is not Category.MOVEMENT
        return Role.FUSABLE if computes else Role.LABEL
    if "silent" in parsed.kinds:
        return Role.LABEL
    if "allocation" in parsed.kinds:
        return Role.ALLOCATION
    if rule and rule.category is Category.COMMUNICATION:
        # Early versions left the arguments unnamed, and then the backend's record says more.
        return Role.LABEL if "_0" in parsed.names else Role.CALL
    return Role.COUNTED if rule else Role.OPAQUE


class Chosen(NamedTuple):
    """A node that makes rows. A call has the nodes that tell of its group, or -1."""

    node: int
    role: int
    title: int
    phase: int
    record: int
    wrapper: int


class Outline:
    """Seven numbers for each node. Operands go to a scratch file."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._columns = array("q")
        self._threads: dict[Any, int] = {}
        self._titles: dict[str, int] = {}
        self._size = 0
        self._ends = array("q", [0])
        self._handles = array("q")
        self._first_ids: set[int] = set()

    def add(self, nodes: list[Node]) -> int:
        """Returns how many of them are malformed."""
        threads, titles, kept, malformed = self._threads, self._titles, [], 0
        for node in nodes:
            try:
                parent, tid, origin, seq = node.parent, node.tid, node.fw_tid, node.seq_id
                schema, is_kernel, handle = node.op_schema, False, node.rf_id
                if node.ctrl_deps is not None:
                    given = {attribute.name: attribute.value for attribute in node.attrs}
                    parent, tid, origin = node.ctrl_deps, given["tid"], given.get("fw_tid", 0)
                    seq, schema = given.get("seq_id", -1), given.get("op_schema", "")
                    is_kernel, handle = given.get("kernel_backend", ""), given.get("rf_id", 0)
                    if node.id <= _FIRST_OP:
                        self._first_ids.add(node.id)
                self._handles.append(handle)
                role = Role.KERNEL if is_kernel else _role(node.name, schema)
                operands = node.operands() if role >= Role.GROUPS else b""
                if role is Role.RECORD and any(word in operands for word in _NO_CALL):
                    role = Role.LABEL
                elif role is Role.COUNTED and is_storeless(operands):
                    role = Role.STORELESS
                title = titles.setdefault(schema or node.name, len(titles)) if operands else -1
                thread = threads.setdefault(tid, len(threads)) << ID_BITS
                # The autograd node that it made, or in backward the one that it ran.
                maker = threads.setdefault(origin, len(threads)) << ID_BITS if origin else thread
                number = maker | seq if seq >= 0 else -1
                self._columns.fromlist([thread | node.id, thread | parent, number, role, title])
            except MALFORMED:
                malformed += 1
                continue
            kept.append(operands)
            self._size += len(operands)
            self._ends.append(self._size)
        self._scratch.write(b"".join(kept))
        return malformed

    def has_holes(self) -> bool:
        """Whether the observer dropped a node, as it does one that has a strided nested tensor.

        PyTorch numbers all that it shows to observers in `rf_id`, and skips no number.
        """
        handles = np.unique(np.frombuffer(self._handles, np.int64))
        lacks_first = _THREAD in self._first_ids and _FIRST_OP not in self._first_ids
        return lacks_first or bool((np.diff(handles[handles > 0]) > 1).any())

    def operands(self, node: int) -> bytes:
        self._scratch.seek(start := self._ends[node])
        return self._scratch.read(self._ends[node + 1] - start)

    def titles(self) -> list[str]:
        """Each op's schema, or its name if it has none."""
        return list(self._titles)

    def chosen(self) -> Iterator[Chosen]:
        """In the order in which they ended."""
        columns = np.frombuffer(self._columns, np.int64).reshape(-1, 5)
        order = np.argsort(columns[:, 0], kind="stable")
        tree = _Tree(columns[order, 0], _ends(columns[:, 0], columns[:, 1])[order])
        number, role, title = (columns[order, at] for at in (2, 3, 4))

        is_call, is_record = role == Role.CALL, role == Role.RECORD
        # Autocast and tensor subclasses run an op again, on the operands that are really used.
        hollow = tree.holds(is_call | (role == Role.PYTHON)) | tree.holds_alike(title)
        hollow |= tree.holds(is_record) & ~is_call
        storeless = role == Role.STORELESS
        is_counted = storeless | (role == Role.COUNTED)
        hollow |= storeless & tree.holds(is_counted)
        whole = (is_counted | is_call) & ~hollow
        rows = whole | (role == Role.KERNEL) | ((role == Role.OPAQUE) & ~hollow)
        fused = (role == Role.FUSABLE) & ~hollow & ~tree.holds(rows | (role == Role.FUSABLE))
        compiled = role == Role.COMPILED
        unseen = compiled & ~tree.holds(compiled | (role == Role.KERNEL))
        rows |= fused | unseen | is_record | (role == Role.ALLOCATION)
        rows = rows & ~tree.inside(whole | fused | is_record) | (role == Role.GROUPS)

        backward = tree.inside(role == Role.BACKWARD)
        forward = (number >= 0) & np.isin(number, number[backward & (role == Role.LABEL)])
        forward |= tree.inside(forward)
        phases = {
            Phase.BACKWARD: backward,
            Phase.FORWARD: forward,
            Phase.OPTIMIZER: tree.inside(role == Role.OPTIMIZER),
        }
        phase = np.select(list(phases.values()), list(map(PHASES.index, phases)))
        record = np.where(tree.holds(is_record), order[tree.next(is_record)], -1)
        wrapper = np.where(tree.inside(is_call), order[tree.previous(is_call)], -1)
        at = np.flatnonzero(rows)
        at = at[np.argsort(order[at])]
        for part in np.array_split(at, len(at) // 4096 + 1):
            picked = (each[part].tolist() for each in (order, role, title, phase, record, wrapper))
            yield from map(Chosen, *picked)


def _ends(keys: Ints, parents: Ints) -> Ints:
    """The highest key within each node."""
    ends, process = keys.copy(), np.flatnonzero(keys % (1 << ID_BITS) == _PROCESS)
    if not len(process) or process[0] == len(keys) - 1:
        by_thread = np.argsort(keys >> ID_BITS, kind="stable")
        ends[by_thread] = np.maximum.accumulate(keys[by_thread])
        return ends
    # The process ends last, so a tool has sorted this file, and only the parents are left.
    order = np.argsort(keys)
    above = order[np.minimum(np.searchsorted(keys[order], parents), len(keys) - 1)]
    above = np.where(keys[above] == parents, above, np.arange(len(keys)))
    for _ in range(len(keys).bit_length()):
        np.maximum.at(ends, above, ends.copy())
        above = above[above]
    return ends


class _Tree:
    """Nodes by ascending key. Each contains those that follow it, up to its end."""

    def __init__(self, keys: Ints, ends: Ints) -> None:
        self._keys, self._ends = keys, ends

    def next(self, marked: Mask) -> Ints:
        """The first marked node after each, or else the last node."""
        at = np.where(marked, np.arange(len(marked)), len(marked) - 1)
        return np.minimum.accumulate(np.append(at[1:], at[-1:])[::-1])[::-1]

    def previous(self, marked: Mask) -> Ints:
        at = np.where(marked, np.arange(len(marked)), 0)
        return np.maximum.accumulate(np.append(at[:1], at[:-1]))

    def holds(self, marked: Mask) -> Mask:
        first = self.next(marked)
        keys = self._keys[first]
        return marked[first] & (self._keys < keys) & (keys <= self._ends)

    def holds_alike(self, kind: Ints) -> Mask:
        order = np.argsort(kind, kind="stable")
        this, then, found = order[:-1], order[1:], np.zeros(len(kind), np.bool_)
        found[this] = (kind[this] == kind[then]) & (self._keys[then] <= self._ends[this])
        return found

    def inside(self, marked: Mask) -> Mask:
        reach = np.maximum.accumulate(np.where(marked, self._ends, -1))
        return np.append(np.zeros(len(marked[:1]), np.bool_), self._keys[1:] <= reach[:-1])
