"""What it costs to ask a ledger a question.

    python -m benchmarks.analysis [observer] [large] [others]

`OPLEDGER_BENCH_LEDGER` may name a ledger from `python -m benchmarks.ledgers`, and
`OPLEDGER_BENCH_RUN` a folder in which `observer` keeps its run for the next time.
"""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import msgspec

import opledger
from benchmarks.ledgers import large_ledger
from benchmarks.parts import Figure, run_parts

BY_OP = "select op, sum(flops) as flops from ops group by op"
STEPS = 800


class Inputs(msgspec.Struct, gc=False):
    shapes: msgspec.Raw


class Node(msgspec.Struct, gc=False):
    name: str
    inputs: Inputs


class Trace(msgspec.Struct):
    """No more than counting FLOPs would need. The shapes are not even decoded."""

    nodes: list[Node]


def timed(function, rounds):
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def command(*args):
    """Seconds, peak MiB and standard output. A child's `ru_maxrss` would begin at ours."""
    with tempfile.TemporaryFile() as out:
        start, peak = time.perf_counter(), 0
        line = [sys.executable, "-m", "opledger", *map(str, args)]
        process = subprocess.Popen(line, stdout=out, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.005)
        seconds = time.perf_counter() - start
        assert process.returncode == 0, args
        out.seek(0)
        return seconds, peak >> 10, out.read()


def record_both(folder):
    """The same steps of the same Llama, first observed and then recorded."""
    import torch

    from benchmarks.recorder import MODELS, observed, recorded, training_step

    torch.set_num_threads(1)
    make, batch = MODELS["Llama"]
    for way in (observed(folder), recorded(f"{folder}/ledger")):
        step = training_step(make(), batch)
        with way:
            for _ in range(STEPS):
                step()


def parse_in_pieces(trace):
    """simdjson at its best: a cacheful of nodes at a time, but the last, and no Python objects."""
    import simdjson

    parser, buffer = simdjson.Parser(), bytearray(1 << 20)
    view, end_of_node = memoryview(buffer), b"\n      },"
    with trace.open("rb", buffering=0) as file:
        start = file.read(4096).index(b"[")
        while os.preadv(file.fileno(), [buffer], start) == len(buffer):
            end = buffer.rindex(end_of_node) + len(end_of_node) - 1
            buffer[0], buffer[end] = b"[]"
            assert len(parser.parse(view[: end + 1]))
            start += end


def observer():
    """The JSON libraries only read the trace, and count nothing. Files are in the page cache.

    Libraries that make a Python object of every value would run out of memory.
    """
    with contextlib.ExitStack() as stack:
        folder = os.environ.get("OPLEDGER_BENCH_RUN")
        folder = Path(folder or stack.enter_context(tempfile.TemporaryDirectory()))
        if not (folder / "ledger").exists():
            record_both(folder)
        trace, ledger = folder / "trace.json", opledger.open(folder / "ledger")
        ops = ledger.sql("select count(*) from ops")[0][0].as_py()
        yield Figure(f"{ops:,} ops", f"{trace.stat().st_size / 1e6:,.0f} MB of JSON")
        peers = {
            "simdjson, in pieces": lambda: parse_in_pieces(trace),
            "msgspec, two fields": lambda: msgspec.json.decode(trace.read_bytes(), type=Trace),
        }
        seconds = {name: timed(read, 3) for name, read in peers.items()}
        for name, spent in seconds.items():
            yield Figure(name, f"{spent:.3f} s")
        ours = {
            "open and query": lambda: opledger.open(folder / "ledger").sql(BY_OP),
            "query, once it is open": lambda: ledger.sql(BY_OP),
        }
        for name, ask in ours.items():
            spent = timed(ask, 9)
            ratio = min(seconds.values()) / spent
            yield Figure(name, f"{spent:.3f} s, {ratio:.0f} times faster", ratio >= 100)


def large():
    with large_ledger() as (folder, _):
        (run,) = opledger.open(folder).sql("from runs").to_pylist()
        seconds, memory, out = command("sql", folder, BY_OP, "--json")
        assert sum(row["flops"] for row in json.loads(out)) == run["flops"]
        met = seconds <= 10 and memory << 20 <= 2e9
        yield Figure(f"{run['ops']:,} ops", f"{seconds:.1f} s, {memory} MiB", met)
        seconds, memory, _ = command(
            "sql", folder, BY_OP.replace("group", "where device = 3 group")
        )
        yield Figure(f"one device of {run['devices']}", f"{seconds:.1f} s, {memory} MiB")
        unchecked = f"import polars as pl; pl.scan_ipc('{folder}/ops').group_by('op')"
        unchecked += ".agg(pl.col('flops').sum()).collect(engine='streaming')"
        seconds = timed(lambda: subprocess.run([sys.executable, "-c", unchecked], check=True), 1)
        yield Figure("Polars on the files, with no check", f"{seconds:.1f} s")


def others():
    with large_ledger() as (folder, _), tempfile.TemporaryDirectory() as scratch:
        rows = "from ops where device = 0 and seq < 1000000"
        for title, args in {
            "diff of two devices": ("diff", folder, 1, 2),
            "a million ops to Parquet": ("sql", folder, rows, "-o", f"{scratch}/ops.parquet"),
            "a million ops to CSV": ("sql", folder, rows, "-o", f"{scratch}/ops.csv"),
            "a million ops to JSON": ("sql", folder, rows, "-o", f"{scratch}/ops.json"),
            "explain": ("explain", folder, 20),
        }.items():
            seconds, memory, _ = command(*args)
            yield Figure(title, f"{seconds:.1f} s, {memory} MiB in its main process")


if __name__ == "__main__":
    warnings.simplefilter("ignore", opledger.LedgerWarning)
    run_parts(large, others, observer)
