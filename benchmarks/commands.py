"""How long each command takes, on a tiny ledger and as each dimension grows tenfold.

python -m benchmarks.commands [tiny] [launch] [growth]
"""

import contextlib
import gc
import os
import statistics
import tempfile
import time
import warnings

import opledger
from benchmarks.ledgers import make_ledger
from benchmarks.parts import run_parts
from tests import commands
from tests.simulator import Simulator

BY_OP = "select op, sum(flops) from ops group by 1"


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


def tiny():
    """Whole processes, on the demo's ledger."""
    with scratch():
        print(f"  demo    {seconds(commands.spawn, 'demo', '--folder', '.', cwd='.'):.1f} s")
        targets = {"--help": 0.2, "verify": 1, "lineage": 1, "sql": 1}
        for name, args in ({"--help": ["--help"]} | readers(latest_checkpoint())).items():
            target = f" (must reach {targets[name]})" if name in targets else ""
            print(f"  {name:7} {seconds(commands.spawn, *args, cwd='.', rounds=5):.2f} s{target}")


def launch():
    with scratch():
        for text in ("pass", "import torch"):
            name = commands.script(".", text)
            theirs = seconds(commands.torchrun, 2, name, cwd=".", rounds=3)
            ours = seconds(commands.spawn, "run", "-n", 2, name, cwd=".", rounds=3)
            print(f"  `{text}`: torchrun {theirs:.1f} s, {ours - theirs:+.1f} s (must reach +5)")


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
        times = {}
        for count in (usual, 10 * usual):
            with scratch():
                times.setdefault("writing", []).append(seconds(make, count))
                for name, args in readers(latest_checkpoint()).items():
                    if count == usual:
                        commands.opledger(*args)
                    times.setdefault(name, []).append(seconds(commands.opledger, *args))
                times.setdefault("open()", []).append(seconds(from_python))
        print(f"  {usual:,} and {10 * usual:,} {dimension} (must reach 12)")
        for name, (small, large) in times.items():
            print(f"    {name:8} {small:6.2f} s {large:6.2f} s {large / small:5.1f}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", opledger.LedgerWarning)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    run_parts(tiny, launch, growth)
