"""What audits cost as devices, checkpoints and ops grow.

    python -m benchmarks.audits [devices] [sweep] [history] [verify]

`devices` also draws docs/audit-cost.svg.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from array import array
from pathlib import Path

import psutil

from benchmarks import cluster_simulator
from benchmarks.parts import Figure, run_parts
from opledger.audit import Charter, Coordinator, open_run
from opledger.graph import Category, Count, Form
from opledger.node import Notary
from opledger.recorder import Journal
from opledger.storage.identity import identity
from opledger.storage.records import Enrolled, Exit
from opledger.storage.ring import RELATIVE, Ring, RingWriter, create_ring
from opledger.storage.rows import BLOCKS_PER_OP, SAVE, Call, File, Save
from opledger.storage.store import Store
from opledger.storage.streams import group_stream
from opledger.summaries import Devices

LAYERS = 100
STEP = 10 * LAYERS + 1


class Job:
    """Data-parallel steps through real rings, notaries and a coordinator, in one process."""

    def __init__(self, folder, devices):
        self.notaries, self.coordinator = [Notary() for _ in range(devices)], Coordinator()
        store, roster = Store(folder), [Enrolled(n.enrol(), "cpu") for n in self.notaries]
        run = open_run(store, identity(), "job", self.coordinator.enrol(), roster, Charter()).run
        self.journals = []
        for rank, notary in enumerate(self.notaries):
            notary.start(store, run, rank, ring := Ring(create_ring()))
            self.journals.append(Journal(RingWriter(ring), rank, devices))
        self.coordinator.start(store, run, Devices.local(self.notaries))
        self.records = [self._step(journal, devices) for journal in self.journals]
        for journal in self.journals:
            for _ in range(STEP):
                journal.event("opledger.start")
        self.steps = 0

    def _step(self, journal, devices):
        """Each layer has two ops forward, three backward, four of an optimizer, and a dead end."""
        rows = []

        def op(inputs, category=Category.ELEMENTWISE, detail=None):
            form, key = Form(f"job.op{len(rows) % 40}", {}, ()), (len(rows) % 40, category, detail)
            counted = Count(category, 0 if detail else 10**9)
            rows.append((journal.define(key, form, 1, detail, counted), inputs))
            return len(rows) - 1

        update = 5 * LAYERS + 1
        weights = [update + 5 * layer + 4 - STEP for layer in range(LAYERS)]
        acts, grads = [], []
        for weight in weights:
            acts.append(op([op([weight, *acts[-1:]], Category.TENSOR_MATH)]))
        back = acts[-1]
        for weight, act in zip(weights[::-1], acts[::-1], strict=True):
            inner = op([back, act])
            back = op([inner, weight], Category.TENSOR_MATH)
            grads.append(op([inner, act], Category.TENSOR_MATH))
        call = Call(group_stream("0", range(devices)), "all_reduce", gives=True, takes=True)
        reduced = op(grads, Category.COMMUNICATION, call)
        for weight in weights:
            op([reduced])
            mean, square = (op([reduced, len(rows) - STEP]) for _ in range(2))
            op([weight, op([mean, square])])

        record = array("q")
        for seq, (site, inputs) in enumerate(rows):
            distances = (RELATIVE + (seq - source) * BLOCKS_PER_OP - 1 for source in inputs)
            record.extend((site, journal.outside, 0, *distances))
        return record

    def train(self, steps):
        for _ in range(steps):
            for journal, record in zip(self.journals, self.records, strict=True):
                record[2] = time.time_ns() // 1000
                journal.append(record.tobytes(), STEP)
        self.steps += steps

    def save(self):
        journal = self.journals[0]
        end = journal.event("opledger.before_save") - 1
        weights = [end - (5 * layer + 1) * BLOCKS_PER_OP + 1 for layer in range(LAYERS)]
        journal.event(SAVE, Save("model.pt", (File(os.urandom(32).hex(), 1),)), weights)
        # The steps refer back by distance, so the next one must not see these two rows.
        for _ in range(STEP - 2 - 5 * LAYERS):
            journal.event("opledger.pad")
        for at in range(5 * LAYERS):
            journal.join([end - (5 * LAYERS - at) * BLOCKS_PER_OP + 1])

    def audit(self):
        """The seconds that an audit takes, once the logs are sealed."""
        for notary in self.notaries:
            notary.cut()
        start = time.perf_counter()
        (saved,) = self.coordinator.audit(time.time_ns() // 1000).conclusion.checkpoints
        seconds = time.perf_counter() - start
        expected = len(self.notaries) * self.steps * (3 * LAYERS - 1) * 10**9
        assert saved.lineage.tensor_math == expected, (saved.lineage, expected)
        return seconds

    def close(self):
        for notary in self.notaries:
            notary.close(Exit(0))
        assert self.coordinator.audit(None).ok


def devices():
    counts = [int(n) for n in os.environ.get("DEVICES", "8,128,1024,10240,100000").split(",")]
    results = [cluster_simulator.measure(count) for count in counts]
    for count, (sent, seconds, memory, rounds) in zip(counts, results, strict=True):
        text = f"{sent:,} bytes from one, {seconds:.3f} s, {memory >> 20:,} MiB, {rounds} rounds"
        yield Figure(f"{count:,} devices", text, sent <= 4000 and seconds <= 30 and memory <= 2e9)
    plot(counts, results)


def plot(counts, results):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "opledger", "font.size": 9})
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 2.8), layout="constrained")
    left.semilogx(counts, [result[0] for result in results], "o-")
    left.set(title="Bytes that the busiest device sends", ylim=(0, 4400))
    right.loglog(counts, [result[1] for result in results], "o-")
    right.set(title="Seconds of one core to merge and check")
    for axes, target in ((left, 4000), (right, 30)):
        axes.axhline(target, color="grey", linestyle="--", label="target")
        axes.set(xlabel="Devices")
        axes.legend(frameon=False, loc="lower right")
    figure.savefig(
        Path(__file__).parents[1] / "docs/audit-cost.svg", metadata={"Date": None, "Creator": None}
    )


def sweep():
    """One audit of a log five times the size of what a notary keeps in memory."""
    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder, 1)
        job.train(1), job.save(), job.audit()
        job.train(5000), job.save()
        sweeper, spent = job.notaries[0]._device._sweeper, []
        plain = sweeper.sweep

        def timed(*args):
            start = time.perf_counter()
            result = plain(*args)
            spent.append(time.perf_counter() - start)
            return result

        sweeper.sweep = timed
        whole = job.audit()
        job.close()
    ops = 5000 * STEP / 1e6
    rate = ops / sum(spent)
    yield Figure("with reading ops back", f"{rate:.1f} million a second", rate >= 5)
    yield Figure("the whole audit", f"{ops / whole:.1f} million a second")


def history():
    """A young run and an old one take turns, so that both see the machine at the same speed."""

    def audit(job):
        job.train(5), job.save()
        return job.audit() * 1e3

    with tempfile.TemporaryDirectory() as folder:
        jobs = Job(f"{folder}/young", 2), Job(f"{folder}/old", 2)
        for job, audits in zip(jobs, (4, 994), strict=True):
            for _ in range(audits):
                audit(job)
        turns = [tuple(map(audit, jobs)) for _ in range(11)]
        for job in jobs:
            job.close()
    early, late = map(statistics.median, zip(*turns, strict=True))
    text = f"{early:.1f} and {late:.1f} ms, {late / early:.2f} times"
    yield Figure("10th and 1,000th audit", text, late <= 1.5 * early)


def verify():
    """The command, on 4 devices with 50 checkpoints."""
    folder = tempfile.mkdtemp()
    job = Job(folder, 4)
    for _ in range(50):
        job.train(500), job.save(), job.audit()
    job.close()
    ops, cores = 4 * job.steps * STEP, sorted(os.sched_getaffinity(0))
    for allowed in (cores[:1], cores):
        start, peak = time.perf_counter(), 0
        command = psutil.Popen(
            [
                "taskset",
                "-c",
                ",".join(map(str, allowed)),
                sys.executable,
                "-m",
                "opledger",
                "verify",
                folder,
            ],
            stdout=subprocess.DEVNULL,
        )
        while command.poll() is None:
            try:
                peak = max(
                    peak, sum(p.memory_info().rss for p in (command, *command.children(True)))
                )
            except psutil.Error:
                continue
            time.sleep(0.1)
        assert command.returncode == 0
        seconds = time.perf_counter() - start
        rate = ops / seconds / len(allowed) / 1e6
        yield Figure(
            f"{ops / 1e6:.0f} million ops on {len(allowed)} cores",
            f"{seconds:.1f} s, {rate:.1f} million a second per core, {peak >> 20} MiB",
            rate >= 2 and peak <= 1e9,
        )
    shutil.rmtree(folder)


if __name__ == "__main__":
    run_parts(sweep, history, verify, devices)
