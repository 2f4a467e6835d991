"""Runs with no Ray and no torch: made-up ops, written to real rings, notaries and a coordinator.

Each op also goes into a plain graph, on which `ancestors` is the brute-force oracle.
"""

import itertools
import os
import time
from array import array
from collections import defaultdict, deque
from dataclasses import dataclass, field

from blake3 import blake3

from opledger.audit import Charter, Coordinator, History, open_run, verify
from opledger.graph import Category, Count, Form, TensorSpec
from opledger.node import Notary
from opledger.recorder import Journal
from opledger.storage.identity import identity, trusted_keys
from opledger.storage.records import Enrolled, Exit, roster_root
from opledger.storage.ring import Ring, RingWriter, create_ring
from opledger.storage.rows import BLOCKS_PER_OP, SAVE, Call, File, Load, Phase, Save
from opledger.storage.store import Store
from opledger.storage.streams import group_stream, pair_stream
from opledger.summaries import Devices

_clock = itertools.count(1_800_000_000_000_000)


@dataclass(eq=False)
class Op:
    rank: int
    seq: int
    time: int
    category: str
    flops: int
    training: bool
    parents: list = field(default_factory=list)
    file: File | None = None


def ancestors(op):
    found, todo = {op}, [op]
    while todo:
        for parent in todo.pop().parents:
            if parent not in found:
                found.add(parent)
                todo.append(parent)
    return found


def by_category(ops):
    totals = dict.fromkeys(("tensor_math", "elementwise", "reduction"), 0)
    for op in ops:
        if op.flops:
            totals[op.category] += op.flops
    return totals


class Simulator:
    def __init__(
        self,
        ledger,
        devices,
        *,
        key=None,
        notary=Notary,
        kind="cpu",
        attest=None,
        clock=time.monotonic,
        **charter,
    ):
        self.store = Store(ledger)
        self.ranks = range(devices)
        self.notaries = [notary() for _ in self.ranks]
        self.coordinator = Coordinator(clock)
        roster = [Enrolled(notary.enrol(), kind, notary.commitment) for notary in self.notaries]
        keys, self.charter = (self.coordinator.enrol(), roster), Charter(**charter)
        attestation = attest and attest(roster_root(*keys))
        self.run = open_run(
            self.store, key or identity(), "sim", *keys, self.charter, attestation
        ).run
        self.journals = []
        for rank, notary in enumerate(self.notaries):
            descriptor = create_ring(1 << 18)
            ring = Ring(descriptor)
            os.close(descriptor)
            notary.start(self.store, self.run, rank, ring)
            self.journals.append(Journal(RingWriter(ring), rank, devices))
        self.coordinator.start(
            self.store, self.run, Devices.local(self.notaries), self.charter.parents
        )
        self.ops = [[] for _ in self.ranks]
        self.saves = []
        self._unlogged = defaultdict(deque)

    def op(self, rank, inputs=(), flops=0, category="tensor_math", training=False, **row):
        op = Op(rank, len(self.ops[rank]), next(_clock), category, flops, training, list(inputs))
        assert all(parent.rank == rank for parent in inputs)
        self.ops[rank].append(op)
        self._unlogged[rank].append((op, [p.seq * BLOCKS_PER_OP + 1 for p in inputs], row))
        return op

    def call(self, rank, call, inputs=()):
        return self.op(rank, inputs, category="communication", name=call.kind, detail=call)

    def collective(self, kind, inputs, root=None, group="0"):
        """`inputs` maps each member to what it hands in. Returns each member's op."""
        stream, made, givers, takers = group_stream(group, inputs), {}, [], []
        for rank, given in inputs.items():
            gives = kind != "broadcast" or rank == root
            takes = {"broadcast": rank != root, "reduce": rank == root}.get(kind, True)
            call = Call(stream, kind, "float32", 4, root, gives=gives, takes=takes)
            made[rank] = self.call(rank, call, given if gives else ())
            givers += [made[rank]] * gives
            takers += [made[rank]] * takes
        for taker in takers:
            taker.parents += givers
        return made

    def send(self, op, destination, tag=0):
        stream = pair_stream("0", op.rank, destination, tag)
        sent = self.call(op.rank, Call(stream, "message", "float32", 4, gives=True), [op])
        received = self.call(destination, Call(stream, "message", "float32", 4, takes=True))
        received.parents.append(sent)
        return received

    def save(self, inputs, path="model.pt", content=None):
        file = File(blake3(content or os.urandom(8)).hexdigest(), 8)
        op = self.op(
            inputs[0].rank, inputs, category="movement", name=SAVE, detail=Save(path, (file,))
        )
        op.file = file
        self.saves.append(op)
        return op

    def load(self, rank, saved=None, path="model.pt"):
        """Load what a save wrote, or a file that nobody knows."""
        file = saved.file if saved else File(blake3(os.urandom(8)).hexdigest(), 8)
        op = self.op(rank, category="movement", name="opledger.load", detail=Load(path, file))
        op.parents += [saved] if saved else []
        return op

    def event(self, rank, detail):
        return self.op(rank, category="movement", name="opledger.event", detail=detail)

    def log(self, rank, until=None):
        """Let a device catch up, to a time or wholly."""
        journal, queue = self.journals[rank], self._unlogged[rank]
        while queue and (until is None or queue[0][0].time <= until):
            op, blocks, row = queue.popleft()
            name, detail = row.get("name", "sim.op"), row.get("detail")
            dtype = row.get("dtype", "float32")
            shape = row.get("shape", (4,))
            key = (name, op.category, op.flops, detail, dtype, shape)
            counted = Count(Category(op.category), op.flops)
            site = journal.sites.get(key) or journal.define(
                key, Form(name, {}, (TensorSpec(dtype, shape),)), 1, detail, counted
            )
            scope = (
                journal.scope(row.get("module", ""), row.get("phase", Phase.OTHER)) + op.training
            )
            journal.append(array("q", (site, scope, op.time, *blocks)).tobytes())

    def seal(self, rank=None):
        for each in self.ranks if rank is None else [rank]:
            self.log(each)
            self.notaries[each].cut()

    def now(self):
        return next(_clock)

    def audit(self, until=None, cuts=None, patience=300_000_000):
        """Audit the saves up to a time. Each device is cut at its time in `cuts`, or at its end."""
        for rank in self.ranks:
            self.log(rank, cuts and cuts[rank])
        return self.coordinator.audit(until or self.now(), patience)

    def close(self, exits=None):
        self.abandon(exits)
        return self.coordinator.audit(None)

    def abandon(self, exits=None):
        for rank in self.ranks:
            self.end(rank, exits[rank] if exits else 0)

    def end(self, rank, status=0):
        self.log(rank)
        assert self.notaries[rank].close(Exit(status))[1] is None

    def history(self):
        return History(self.store).read([self.run]).runs[self.run]

    def verify(self, **options):
        return verify(self.store, trusted_keys(), **options)

    def train(self, steps, weights=None, flops=1000):
        """Data-parallel steps. Returns each rank's weights."""
        weights = weights or {rank: self.op(rank) for rank in self.ranks}
        for _ in range(steps):
            grads = {r: [self.op(r, [w], flops, training=True)] for r, w in weights.items()}
            reduced = self.collective("all_reduce", grads)
            weights = {
                rank: self.op(rank, [w, reduced[rank]], 10, "elementwise", phase=Phase.OPTIMIZER)
                for rank, w in weights.items()
            }
        return weights


def small_run(ledger, **options):
    """Two ranks, two checkpoints, three audits and three segments for each rank."""
    sim = Simulator(ledger, 2, **options)
    weights = None
    for path in ("first.pt", "second.pt"):
        weights = sim.train(3, weights)
        sim.save([weights[0]], path)
        sim.audit()
    sim.close()
    return sim
