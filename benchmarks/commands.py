"""How long each command takes, on a tiny ledger and as each dimension grows tenfold.

python -m benchmarks.commands [tiny] [launch] [live] [growth]
"""

import contextlib
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import opledger
from benchmarks.ledgers import make_ledger
from benchmarks.parts import Figure, run_parts
from tests import commands
from tests.simulator import Simulator

BY_OP = "select op, sum(flops) from ops group by 1"
GROWTH = 12
"""The most that ten times the work may take."""

TRAIN = """
    import sys, torch, torch.distributed as dist
    steps, saves = map(int, sys.argv[1:])
    dist.init_process_group("gloo")
    layers = [torch.nn.Linear(16, 16) for _ in range(4)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, steps + 1):
        model(torch.randn(8, 16)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step % (steps // saves) == 0:
            torch.save(model.state_dict(), f"{step}.pt")
    dist.destroy_process_group()
"""


def readers(checkpoint):
    return {
        "verify": ["verify"],
        "status": ["status"],
        "lineage": ["lineage"],
        "sql": ["sql", "ledger", BY_OP],
        "explain": ["explain", checkpoint],
        "diff": ["diff", "0", "1", "--run", checkpoint.partition("/")[0]],
        "report": ["report", "-o", "report.html"],
        "export": ["export", "-o", "trace.pftrace", "--run", checkpoint.partition("/")[0]],
    }


def seconds(function, *args, rounds=1, **kwargs):
    times = []
    for _ in range(rounds):
        gc.collect()
        start = time.perf_counter()
        result = function(*args, **kwargs)
        times.append(time.perf_counter() - start)
        assert not getattr(result, "status", 0), result.err
    return statistics.median(times)


def latest_checkpoint():
    return commands.opledger("lineage", "--json").json[-1]["checkpoint"]


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


def python(code):
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)


def grown(name, small, large):
    text = f"{small:.2f} s to {large:.2f} s, {large / small:.1f} times"
    return Figure(name, text, large <= GROWTH * small)


def tiny():
    """Whole processes, on the demo's ledger."""
    with scratch():
        yield Figure("demo", f"{seconds(commands.spawn, 'demo', '--folder', '.', cwd='.'):.1f} s")
        targets = {"--help": 0.2, "verify": 1, "lineage": 1, "sql": 1}
        for name, args in ({"--help": ["--help"]} | readers(latest_checkpoint())).items():
            spent = seconds(commands.spawn, *args, cwd=".", rounds=5)
            yield Figure(
                name, f"{spent:.2f} s", spent <= targets[name] if name in targets else None
            )
        for name, code in {
            "open()": f"opledger.open().sql({BY_OP!r})",
            "record()": "with opledger.record('other'): pass",
        }.items():
            spent = seconds(python, f"import opledger\n{code}", rounds=5)
            yield Figure(name, f"{spent:.2f} s")


def launch():
    with scratch():
        for text in ("pass", "import torch"):
            name = commands.script(".", text)
            theirs = seconds(commands.torchrun, 2, name, cwd=".", rounds=3)
            more = seconds(commands.spawn, "run", "-n", 2, name, cwd=".", rounds=3) - theirs
            yield Figure(f"`{text}`", f"{more:.1f} s more than torchrun's {theirs:.1f}", more <= 5)


def live():
    """Real runs, with Ray and DDP."""

    def run(devices=2, steps=1000, saves=20):
        with scratch():
            name = commands.script(".", TRAIN)
            return seconds(commands.spawn, "run", "-n", devices, name, steps, saves, cwd=".")

    usual = run()
    yield grown("ops", usual, run(steps=10_000))
    yield grown("checkpoints", usual, run(saves=200))
    yield grown("devices", run(steps=20, saves=2), run(devices=20, steps=20, saves=2))


def simulate(devices=2, checkpoints=2, runs=1):
    """Each run goes on from the last checkpoint of the one before."""
    saved = None
    for _ in range(runs):
        sim = Simulator("ledger", devices)
        weights = saved and {rank: sim.load(rank, saved) for rank in sim.ranks}
        for number in range(checkpoints):
            weights = sim.train(5, weights)
            saved = sim.save([weights[0]], f"{sim.run}-{number}.pt")
            sim.audit()
        sim.close()


DIMENSIONS = {
    "ops": (500_000, lambda count: make_ledger("ledger", count)),
    "devices": (32, lambda count: simulate(devices=count)),
    "checkpoints": (30, lambda count: simulate(checkpoints=count)),
    "runs": (15, lambda count: simulate(runs=count)),
}


def from_python():
    opledger.open("ledger").sql(BY_OP)


def growth():
    """In this process, so that starting one does not flatter the ratio."""
    for dimension, (usual, make) in DIMENSIONS.items():
        times, sizes = {}, []
        for count in (usual, 10 * usual):
            with scratch():
                spent = seconds(make, count)
                if dimension != "ops":  # There it is mostly the time to load PyTorch.
                    times.setdefault("writing it all", []).append(spent)
                sizes.append(sum(file.stat().st_size for file in Path("ledger").rglob("*.*")))
                for name, args in readers(latest_checkpoint()).items():
                    spent = seconds(commands.opledger, *args, rounds=3)
                    times.setdefault(name, []).append(spent)
                times.setdefault("open()", []).append(seconds(from_python, rounds=3))
        yield Figure(f"{usual:,} {dimension}", f"{sizes[1] / sizes[0]:.1f} times the bytes")
        yield from (grown(f"{dimension}, {name}", *pair) for name, pair in times.items())


if __name__ == "__main__":
    warnings.simplefilter("ignore", opledger.LedgerWarning)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    run_parts(tiny, launch, live, growth)
