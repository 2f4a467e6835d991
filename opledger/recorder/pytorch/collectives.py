"""Logging communication. A call is logged before it is made, since it may never return."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from opledger.graph import Category, Count, Form
from opledger.graph.table import find_rule
from opledger.recorder.arrays import spec_of
from opledger.recorder.journal import Journal
from opledger.recorder.patches import Patches, require
from opledger.recorder.pytorch.higher_order import log_whole
from opledger.recorder.pytorch.ops import Handler, Target
from opledger.recorder.pytorch.roles import Roles
from opledger.recorder.pytorch.tensors import dtype_name, outline, tensors_in
from opledger.storage.collectives import COLLECTIVES, Collective, gives, takes
from opledger.storage.rows import BLOCKS_PER_OP, Call, Note
from opledger.storage.streams import group_stream, pair_stream

_NO_RESULT = ("barrier", "send")
_REDUCE_OPS = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_resolve_process_group = require(dist.distributed_c10d, "_resolve_process_group")
_COUNT = Count(Category.COMMUNICATION, 0)


class Group(NamedTuple):
    name: str
    stream: str
    ranks: list[int]
    """The members' global ranks, in the group's own order."""
    own: int
    last: int
    untagged: tuple[str, ...] = ()
    """Types of device on which NCCL serves it, pairing messages in order whatever their tags."""

    def is_inside(self, journal: Journal) -> bool:
        """Whether the members are devices of this run, with the numbers that the run gave them."""
        return self.own == journal.rank and self.last < journal.devices


class Logged(NamedTuple):
    """A call's row, and the `blocks` of the tensors that its op will return."""

    op: str
    seq: int
    call: Call | Note
    group: Group
    named: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    read: list[int]
    """What its inputs held, before its outputs were written."""
    blocks: range


class Observer(Protocol):
    def logging(self) -> AbstractContextManager[None]: ...
    def begin(self, logged: Logged) -> Callable[[Any, list[Tensor]], None]:
        """A call is about to be made. Gives what takes its op's result, and its new tensors."""

    def waited(self, work: Any) -> None: ...


_groups: WeakKeyDictionary[Any, Group] = WeakKeyDictionary()


def is_collective(op: str) -> bool:
    rule = find_rule(op)
    return op in COLLECTIVES or (rule is not None and rule.category is Category.COMMUNICATION)


def group_of(handle: Any) -> Group:
    """The group that an op was given, by name, boxed or as it is."""
    if isinstance(handle, str):
        group = _resolve_process_group(handle)
    else:
        group = handle if isinstance(handle, dist.ProcessGroup) else dist.ProcessGroup.unbox(handle)
    if group not in _groups:
        try:
            ranks, name = dist.get_process_group_ranks(group), str(group.group_name)
            untagged = tuple(re.findall(r"(\w+):nccl", dist.get_backend_config(group)))
            _groups[group] = Group(
                name, group_stream(name, ranks), ranks, ranks[group.rank()], max(ranks), untagged
            )
        except (KeyError, ValueError, RuntimeError):
            # A group made by hand, whose members torch.distributed does not know.
            _groups[group] = Group("", "", [], -1, 0)
    return _groups[group]


class Collectives:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._journal = target.journal
        self._memory = target.memory
        self._undelivered: dict[int, None] = {}
        self._from_anyone: dict[Any, Callable[[int], object]] = {}
        self.observer: Observer | None = None

    def hook(self, patches: Patches) -> None:
        patches.wrap(dist.Work, "wait", self._wait)

    def handler(self, roles: Roles, run: Callable[..., Any]) -> Handler:
        def handle(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            named = dict(zip(roles.names, roles.bind(args, kwargs), strict=True))
            if any(t.is_meta or type(t) is self._target.ignored for t in tensors_in(args)):
                return run(*args, **kwargs)
            if roles.op == "c10d.recv_any_source_":
                work = run(*args, **kwargs)
                self._from_anyone[dist.Work.unbox(work)] = lambda source: self._call(
                    roles.op, [(COLLECTIVES["c10d.recv_"], named | {"src": source})], lambda: None
                )
                return work
            calls = _calls(roles.op, named)
            result = self._call(roles.op, calls, lambda: run(*args, **kwargs))
            if not calls:
                self._journal.note("unrecorded", f"The communication of {roles.op}")
                log_whole(self._target, roles.op, named, tensors_in(result))
            return result

        return handle

    def _call(
        self, op: str, calls: list[tuple[Collective, dict[str, Any]]], run: Callable[[], Any]
    ) -> Any:
        observer = self.observer
        with observer.logging() if observer else nullcontext():
            rows = [self._log(op, entry, given) for entry, given in calls]
        endings = [observer.begin(row) for row in rows] if observer else []
        result = run()
        blocks = [block for row in rows for block in row.blocks]
        made = tensors_in(result)[: len(blocks)]
        for tensor, block in zip(made, blocks, strict=False):
            self._memory.produce(tensor, block)
        for end in endings:
            end(result, made)
        return result

    def _wait(self, wait: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
        """A receive from any source is logged once its source is known."""
        result = wait(work, *args, **kwargs)
        if self._from_anyone and (log := self._from_anyone.pop(work, None)):
            log(work._source_rank())
        if self.observer and result is not False:
            self.observer.waited(work)
        return result

    def delivers(self, destination: Tensor, source: Any) -> bool:
        """Whether a copy is how gloo ends a reduce-scatter, from a buffer that no op filled.

        Logging it would cut the output off from the call.
        """
        if not (self._undelivered and isinstance(source, Tensor) and self._memory.is_new(source)):
            return False
        blocks = [] if self._memory.is_new(destination) else self._memory.read([destination])
        return len(blocks) == 1 and self._undelivered.pop(blocks[0], True) is None

    def _expect_delivery(self, block: int) -> None:
        self._undelivered[block] = None
        if len(self._undelivered) > 4096:
            del self._undelivered[next(iter(self._undelivered))]

    def _log(self, op: str, entry: Collective, named: dict[str, Any]) -> Logged:
        """Log a call and write its outputs."""
        journal, memory = self._journal, self._memory
        inputs = tensors_in(named.get(entry.reads or ""))
        outputs = tensors_in(named.get(entry.writes or ""))
        returned = len(inputs) if entry.writes is None and entry.kind not in _NO_RESULT else 0
        group = group_of(named.get("process_group", named.get("group_name")))
        call = self._describe(entry.kind, group, named, inputs, outputs)
        if entry.kind == "broadcast" and isinstance(call, Call):
            # The root's tensor stays as it is, and the others' old values are gone.
            inputs, outputs = (inputs, []) if call.gives else ([], outputs)

        key = (op, call, outline(inputs), outline(outputs), returned)
        site = journal.sites.get(key)
        if site is None:
            form = Form(op, {"input": tuple(map(spec_of, inputs))}, tuple(map(spec_of, outputs)))
            site = journal.define(key, form, returned or len(outputs), call, _COUNT)
        scope = self._target.scopes.current(any(t.requires_grad for t in inputs))
        read = memory.read(inputs)
        first = journal.write(site, scope, read + memory.kept(outputs)) + 1
        for block, tensor in enumerate(outputs, first):
            memory.write(tensor, block)
            if entry.kind == "reduce_scatter":
                self._expect_delivery(block)
        blocks = range(first, first + returned)
        return Logged(op, first // BLOCKS_PER_OP, call, group, named, inputs, outputs, read, blocks)

    def _describe(
        self,
        kind: str,
        group: Group,
        named: dict[str, Any],
        inputs: list[Tensor],
        outputs: list[Tensor],
    ) -> Call | Note:
        peer = next((named[n] for n in ("root_rank", "src", "dst") if n in named), None)
        if not group.is_inside(self._journal) or (
            peer is not None and not 0 <= peer < len(group.ranks)
        ):
            return Note("outside-call", kind)
        if kind == "barrier":
            return Call(group.stream, kind)
        me, peer = self._journal.rank, None if peer is None else group.ranks[peer]
        # The side whose size is the same on all members.
        sized = outputs if kind in ("scatter", "receive") else inputs
        elements = sum(tensor.numel() for tensor in sized)
        dtype = dtype_name(sized[0].dtype) if sized else ""

        if kind in ("send", "receive") and peer is not None:
            source, destination = (me, peer) if kind == "send" else (peer, me)
            tag = 0 if sized and sized[0].device.type in group.untagged else named["tag"]
            stream = pair_stream(group.name, source, destination, tag)
            return Call(
                stream, "message", dtype, elements, gives=kind == "send", takes=kind != "send"
            )
        if kind == "all_to_all":
            sends = _splits(inputs, named.get("input_split_sizes"), group.ranks)
            receives = _splits(outputs or inputs, named.get("output_split_sizes"), group.ranks)
            return Call(group.stream, kind, dtype, 0, None, "", True, True, sends, receives)
        if kind == "all_gather":
            elements = sum(t.numel() for t in outputs) if outputs else elements * len(group.ranks)
        reduce = named.get("reduce_op", "")
        return Call(
            group.stream,
            kind,
            dtype,
            elements,
            root=peer,
            reduce=reduce.lower() if isinstance(reduce, str) else _REDUCE_OPS[reduce.op()],
            gives=gives(kind, peer == me),
            takes=takes(kind, peer == me),
        )


def _calls(op: str, named: dict[str, Any]) -> list[tuple[Collective, dict[str, Any]]]:
    """The calls that an op makes, each with its arguments. None if the op is not known."""
    if op != "_c10d_functional.batch_p2p_ops":
        return [(COLLECTIVES[op], named)] if op in COLLECTIVES else []
    lists = (named[name] for name in ("op_list", "peer_list", "tag_list", "tensors"))
    return [
        (
            COLLECTIVES[f"_c10d_functional.{kind}"],
            named | {"src": peer, "tag": tag, "tensor": tensor},
        )
        for kind, peer, tag, tensor in zip(*lists, strict=True)
    ]


def _splits(tensors: list[Tensor], rows: Sequence[int] | None, ranks: list[int]) -> tuple[int, ...]:
    """The bytes that an all-to-all exchanges with each member, in ascending order of rank."""
    if rows is None:
        sizes = [tensor.nbytes for tensor in tensors]
    elif rows:
        row = tensors[0].shape[1:].numel() * tensors[0].itemsize
        sizes = [count * row for count in rows]
    else:
        sizes = [tensors[0].nbytes // len(ranks)] * len(ranks)
    by_rank = dict(zip(ranks, sizes, strict=False))  # The call itself will refuse a wrong length.
    return tuple(by_rank.get(rank, 0) for rank in sorted(ranks))
