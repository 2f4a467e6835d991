"""A large ledger that passes `verify`, for the benchmarks of what reads one.

    python -m benchmarks.ledgers FOLDER [MILLIONS]

One real step of a Llama under DDP is recorded. It is then repeated, with noisy times, through real
rings, notaries and a coordinator. One rank is slow.
"""

import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from opledger.audit import Charter, Coordinator, History, open_run
from opledger.node import Notary
from opledger.recorder import Journal
from opledger.storage.identity import identity, spell_key
from opledger.storage.records import Enrolled, Exit
from opledger.storage.ring import OP_HEADER, Ring, RingWriter, create_ring
from opledger.storage.rows import BLOCKS_PER_OP, SAVE, File, Phase, Save, Site
from opledger.storage.store import Store
from opledger.storage.streams import group_stream
from opledger.summaries import Devices

DEVICES, CHECKPOINTS, SLOW_RANK = 8, 20, 5
SEGMENT = 30_000
"""Ops. About what a notary seals in 0.8 seconds when a GPU is kept busy."""


def recorded_rows():
    """Four steps and a save, with each row's input blocks. The last two steps are alike."""
    import torch
    import torch.distributed as dist

    import opledger
    from benchmarks.recorder import MODELS

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    make, batch = MODELS["Llama"]
    with tempfile.TemporaryDirectory() as folder:
        with opledger.record(folder):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            model = torch.nn.parallel.DistributedDataParallel(make())
            optimizer = torch.optim.AdamW(model.parameters())
            for _ in range(4):
                with torch.autocast("cpu", torch.bfloat16):
                    loss = model(**batch).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            torch.save(model.state_dict(), f"{folder}/model.pt")
            dist.destroy_process_group()
        files = sorted(Path(folder, "ops").rglob("*.arrow"))
        rows = [row for file in files for row in pa.ipc.open_file(file).read_all().to_pylist()]

    # The rows of spot checks and digests would not hold for other ranks and steps.
    kinds = [json.loads(row["detail"] or "{}").get("type") for row in rows]
    rows = [row for row, k in zip(rows, kinds, strict=True) if k in (None, "call", "note", "save")]
    places = {row["seq"]: at for at, row in enumerate(rows)}
    for row in rows:
        blocks = (row["seq"] * BLOCKS_PER_OP - r if r > 0 else -r for r in row["reads"])
        pairs = (divmod(block, BLOCKS_PER_OP) for block in blocks)
        row["inputs"] = [places[seq] * BLOCKS_PER_OP + k for seq, k in pairs if seq in places]
        row |= {"checkable": False, "flops": int(row["flops"])}
        if row["category"] == "communication":
            call = json.loads(row["detail"]) | {"stream": group_stream("0", range(DEVICES))}
            row["detail"] = json.dumps(call)
    return rows[: [row["op"] for row in rows].index(SAVE) + 1]


class Rank:
    def __init__(self, journal, rows, start, length):
        self.journal, self.start, self.length = journal, start, length
        self.rng = np.random.default_rng(journal.rank)
        self.saved = np.array(rows[-1]["inputs"])
        self.base = start - length
        self.words, self.times, self.inputs = self._encode(rows[:start])
        self.words[self.times] = time.time_ns() // 1000
        journal.append(self.words.tobytes(), start)
        self.next = start
        self.words, self.times, self.inputs = self._encode(rows[start : start + length])

    def _encode(self, rows):
        journal, words, times, inputs = self.journal, [], [], []
        for row in rows:
            site = Site(*(row[name] for name in Site.__struct_fields__))
            word = journal.sites.get(site) or journal.define_site(site, site)
            scope = journal.scope(row["module"], Phase(row["phase"])) + row["training"]
            times.append(len(words) + 2)
            inputs += range(len(words) + OP_HEADER, len(words) + OP_HEADER + len(row["inputs"]))
            words += [word, scope, 0, *row["inputs"]]
        return np.array(words), np.array(times), np.array(inputs)

    def step(self, now):
        """Returns the time at which it ends."""
        words, blocks = self.words.copy(), self.words[self.inputs]
        source = blocks // BLOCKS_PER_OP
        earlier = (source >= self.start - self.length) * (self.base - self.start + self.length)
        shift = np.where(source >= self.start, self.next - self.start, earlier)
        words[self.inputs] += shift * BLOCKS_PER_OP
        pace = 25 * (1.15 if self.journal.rank == SLOW_RANK else 1)
        words[self.times] = now + np.cumsum(self.rng.exponential(pace, self.length)).astype(int)
        self.journal.append(words.tobytes(), self.length)
        self.base, self.next = self.next, self.next + self.length
        return int(words[self.times[-1]])

    def save(self, path):
        moved = (self.saved // BLOCKS_PER_OP >= self.start) * (self.base - self.start)
        save = Save(path, (File(os.urandom(32).hex(), 1 << 20),))
        self.journal.event(SAVE, save, (self.saved + moved * BLOCKS_PER_OP).tolist())
        self.next += 1


def make_ledger(folder, ops):
    rows = recorded_rows()
    updates = np.array([row["phase"] == Phase.OPTIMIZER for row in rows])
    *_, start, end = np.flatnonzero(updates[:-1] & ~updates[1:]) + 1
    store, notaries, coordinator = Store(folder), [Notary() for _ in range(DEVICES)], Coordinator()
    roster = [Enrolled(notary.enrol(), "cpu") for notary in notaries]
    run = open_run(store, identity(), "llama.py", coordinator.enrol(), roster, Charter()).run
    ranks = []
    for rank, notary in enumerate(notaries):
        notary.start(store, run, rank, ring := Ring(create_ring()))
        journal = Journal(RingWriter(ring), rank, DEVICES)
        ranks.append(Rank(journal, rows, int(start), int(end - start)))
    coordinator.start(store, run, Devices.local(notaries))

    now, steps = time.time_ns() // 1000, -(-ops // (DEVICES * CHECKPOINTS * (end - start)))
    for checkpoint in range(1, CHECKPOINTS + 1):
        for step in range(1, steps + 1):
            now = max(rank.step(now) for rank in ranks)
            for notary in notaries if step % (SEGMENT // (end - start)) == 0 else ():
                notary.cut()
        ranks[0].save(f"step-{checkpoint * steps}.pt")
        now = max(now, time.time_ns() // 1000)
        assert coordinator.audit(now).ok
    for notary in notaries:
        assert not (failure := notary.close(Exit(0))[1]), failure
    assert coordinator.audit(None).ok


@contextlib.contextmanager
def large_ledger(ops=100_000_000):
    """A folder and its operator's key. `OPLEDGER_BENCH_LEDGER` may name an earlier one."""
    with tempfile.TemporaryDirectory() as scratch:
        if not (folder := os.environ.get("OPLEDGER_BENCH_LEDGER")):
            make_ledger(folder := scratch, ops)
        store = Store.existing(folder)
        (run,) = History(store).read(store.runs()).runs.values()
        yield folder, spell_key(run.opening.operator)


if __name__ == "__main__":
    make_ledger(sys.argv[1], int(float([*sys.argv, 100][2]) * 1e6))
