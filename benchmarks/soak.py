"""Random faults for half an hour, on a head and two workers in namespaces. It needs root.

    python -m benchmarks.soak [MINUTES] [SEED]

Two jobs write to one ledger. The `battered` one has a rank on each worker and takes every fault.
The `steady` one takes those that restart nothing, so that its processes live to the end and show
any growth in memory. Launchers are ended only in the last sixth, for the same reason.
"""

import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil

from opledger.storage.identity import identity
from tests.cluster import network, resumable
from tests.cluster.aftermath import Aftermath
from tests.commands import OPLEDGER

PAUSE, EVERY = 0.2, 50
"""Seconds between steps, and steps between saves."""
BETWEEN_FAULTS = 10, 50
DISK = 256 << 20
FLAT = 1.1
"""The most that the last sixth may take, against the second."""


class Job:
    def __init__(self, soak, name, *options):
        self.soak, self.name, self.options = soak, name, options
        self.folder = soak.folder / name
        self.folder.mkdir()
        self.start()

    def start(self):
        head = self.soak.cluster["head"]
        command = [*OPLEDGER, "run", "--address", network.HEAD, "--unproven", *self.options]
        command += ["--ledger", self.soak.cluster.private / "ledger", "--join-timeout", "10m"]
        command += [resumable.__file__, PAUSE, EVERY, "graceful"]
        with (self.folder / "output.txt").open("a") as output:
            self.process = subprocess.Popen(
                head.command(*command, cwd=self.folder), env=head.env, stdout=output, stderr=output
            )

    @property
    def launcher(self):
        return psutil.Process(self.process.pid).children()[0]

    def await_save(self):
        """Until an audit takes in a checkpoint that is saved after now."""
        before, deadline = set(self.folder.glob("step-*.pt")), time.monotonic() + 900
        while True:
            output = (self.folder / "output.txt").read_text()
            if any(new.name in output for new in set(self.folder.glob("step-*.pt")) - before):
                return
            assert self.process.poll() is None, output[-2000:]
            assert time.monotonic() < deadline, output[-2000:]
            self.soak.wait(1)


class Soak:
    def __init__(self, cluster, folder, seed):
        self.cluster, self.folder, self.rng = cluster, folder, random.Random(seed)
        cluster["head"].shell(f"mount -t tmpfs -o size={DISK} none {cluster.private}")
        self.disk = Path(f"/proc/{cluster['head'].init.pid}/root{cluster.private}")
        self.watched, self.memory, self.began = {}, defaultdict(list), time.monotonic()
        self.steady = Job(self, "steady", "-n", 1, "--master-addr", network.ADDRESSES["one"])
        self.steady.await_save()
        self.watched = {
            "steady launcher": self.steady.launcher,
            "steady notary": cluster["one"].processes("ray::NotaryActor")[0],
            "steady rank": cluster["one"].processes("-u -c")[0],
            "steady rank's parent": cluster["one"].processes("ray::MachineActor")[0],
        }
        pair = ["--nnodes", 2, "--nproc-per-node", 1]
        self.battered = Job(self, "battered", *pair, "--max-restarts", 1000)
        self.battered.await_save()
        self.watched["battered launcher"] = self.battered.launcher
        self.memory.clear()
        self.began = time.monotonic()

    def wait(self, seconds):
        """Meanwhile measure, and start a machine again that Ray has given up."""
        for _ in range(int(seconds)):
            time.sleep(1)
            for name, process in self.watched.items():
                with contextlib.suppress(psutil.Error):
                    if used := process.memory_info().rss:
                        self.memory[name].append((time.monotonic() - self.began, used))
        if "two" in self.cluster.machines and not self.cluster["two"].processes("raylet/raylet"):
            self.machine()

    def kill(self, machine, word):
        for process in self.cluster[machine].processes(word):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    # The faults.

    def rank(self):
        self.kill("two", "-u -c")

    def notary(self):
        """Then go back to a whole checkpoint, or all later lineages would be lower bounds."""
        whole = set(sorted(self.battered.folder.glob("step-*.pt"))[:-1])
        self.kill("two", "ray::NotaryActor")
        self.wait(15)
        self.rank()
        for later in set(self.battered.folder.glob("step-*.pt")) - whole if whole else ():
            later.unlink()

    def coordinators(self):
        self.kill("head", "ray::CoordinatorActor")

    def depots(self):
        self.kill("head", "ray::DepotActor")

    def machine(self):
        self.cluster.power_off("two")
        self.wait(10)
        self.cluster.boot("two")

    def partition(self):
        self.cluster.cut_off("two")
        time.sleep(self.rng.uniform(2, 40))
        self.cluster.reconnect("two")

    def full_disk(self):
        with contextlib.suppress(OSError):
            (self.disk / "filler").write_bytes(bytes(DISK))
        self.wait(self.rng.uniform(2, 30))
        (self.disk / "filler").unlink()

    def launcher(self, number=signal.SIGKILL):
        self.battered.launcher.send_signal(number)
        self.battered.process.wait()
        self.battered.start()

    def sigterm(self):
        self.launcher(signal.SIGTERM)

    def run(self, seconds):
        early = ["rank", "notary", "coordinators", "depots", "machine", "partition", "full_disk"]
        late, deck, done = ["sigterm", "launcher"], [], Counter()
        while (now := time.monotonic() - self.began) < seconds or late:
            deck = deck or self.rng.sample(early, len(early))
            fault = late.pop() if late and now > seconds * 5 / 6 else deck.pop()
            done[fault] += 1
            getattr(self, fault)()
            self.battered.await_save()
            took = time.monotonic() - self.began - now
            print(f"{now:6.0f} s  {fault}: a new save was audited after {took:.0f} s", flush=True)
            self.wait(self.rng.uniform(*BETWEEN_FAULTS))
        for job in (self.steady, self.battered):
            (job.folder / "end").touch()
        return done, [job.process.wait() for job in (self.steady, self.battered)]


def is_flat(memory, seconds):
    print(f"{'MiB in each sixth':22}")
    flat = True
    for name, samples in memory.items():
        parts = [[used for at, used in samples if min(6 * at // seconds, 5) == n] for n in range(6)]
        medians = [statistics.median(part) / 2**20 for part in parts if part]
        print(f"{name:22}", *(f"{median:6.0f}" for median in medians))
        flat &= medians[-1] <= FLAT * medians[1]
    return flat


def main(minutes="30", seed="0"):
    if reason := network.why_not():
        sys.exit(f"The soak {reason}.")
    seconds, folder = float(minutes) * 60, Path(tempfile.mkdtemp(prefix="soak"))
    print(f"The jobs' output and checkpoints are in {folder}", flush=True)
    os.environ["XDG_CONFIG_HOME"] = str(folder)
    identity()
    with network.Cluster() as cluster:
        soak = Soak(cluster, folder, int(seed))
        faults, exits = soak.run(seconds)
        subprocess.run(["cp", "-r", soak.disk / "ledger", folder], check=True)
    flat = is_flat(soak.memory, seconds)
    print(f"{faults.total()} faults: {dict(faults)}. The jobs exited with {exits}.")
    after = Aftermath(folder / "ledger")
    ops, audits = (sum(getattr(r, name) for r in after.report.runs) for name in ("ops", "audits"))
    print(f"{len(after.runs)} runs, {ops:,} ops and {audits} audits verify, with no damage.")
    whole = len(after.exact())
    print(
        f"Of {len(after.checkpoints)} checkpoints {whole} are exact, and the rest say 'at least'."
    )
    print(f"The steady job's findings: {after.findings(0)}")
    # The battered job fails its audit if a rank has trained on without its notary.
    sys.exit(not flat or exits not in ([0, 0], [0, 1]) or bool(after.findings(0)))


if __name__ == "__main__":
    main(*sys.argv[1:])
