"""What importing and exporting traces costs. Each measurement is a process of its own.

python -m benchmarks.traces [trace] [dumps]
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.parts import Figure, run_parts
from tests.analysis.traces.made import save_dumps

GB = 10**9
COMMAND = ("-m", "opledger")

PEERS = {
    "json.load": "import json; json.load(open(FILE))",
    "msgspec, building the same objects": (
        "import gc, msgspec; gc.disable(); msgspec.json.decode(open(FILE, 'rb').read())"
    ),
    "msgspec, only checking the syntax": (
        "import msgspec; msgspec.json.decode(open(FILE, 'rb').read(), type=msgspec.Raw)"
    ),
}


def observe(file: Path) -> None:
    """Train a small transformer, on batches of 200 different shapes. Keeps the FLOPs beside it."""
    import torch
    from torch import nn
    from torch.profiler import ExecutionTraceObserver

    torch.manual_seed(0)
    torch.set_num_threads(1)
    width, hidden, depth, flops = 16, 32, 4, 0
    layers = (nn.TransformerEncoderLayer(width, 2, hidden, batch_first=True) for _ in range(depth))
    model = nn.Sequential(nn.Embedding(50, width), *layers)
    optimizer = torch.optim.AdamW(model.parameters())
    observer = ExecutionTraceObserver().register_callback(str(file))
    observer.start()
    while file.stat().st_size < GB:
        batch, length = int(torch.randint(2, 7, ())), int(torch.randint(2, 42, ()))
        model(torch.randint(50, (batch, length))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        # Three products for each in the forward pass: projections, the MLP, and attention.
        flops += 3 * depth * 2 * batch * length * width * (4 * width + 2 * hidden + 2 * length)
    observer.stop()
    observer.unregister_callback()
    file.with_suffix(".flops").write_text(str(flops))


def measure(*arguments: object, status: int = 0) -> tuple[float, int, bytes]:
    """The seconds, peak bytes and output of Python with these arguments."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE)
    output = child.stdout.read()
    _, ended, usage = os.wait4(child.pid, 0)
    assert os.waitstatus_to_exitcode(ended) == status, arguments
    return time.perf_counter() - start, usage.ru_maxrss << 10, output


def cost(seconds: float, memory: int) -> str:
    return f"{seconds:.1f} s, {memory / 1e6:,.0f} MB"


def trace() -> Iterator[Figure]:
    """PyTorch's own observer writes it."""
    with tempfile.TemporaryDirectory() as scratch:
        plain, packed = Path(scratch, "trace.json"), Path(scratch, "trace.json.gz")
        # Not in this process: a child's peak memory starts at its parent's.
        measure("-c", f"from benchmarks.traces import *; observe(Path({str(plain)!r}))")
        with plain.open("rb") as source, gzip.open(packed, "wb", 1) as target:
            shutil.copyfileobj(source, target)
        expected = int(plain.with_suffix(".flops").read_text())
        for file in (plain, packed):
            ledger = Path(scratch, file.suffix)
            seconds, memory, output = measure(
                *COMMAND, "import", file, "--ledger", ledger, "--json"
            )
            found = json.loads(output)
            assert found["flops_by_category"]["tensor_math"] == expected
            name = f"{file.name} of {file.stat().st_size / 1e6:,.0f} MB"
            yield Figure(name, cost(seconds, memory), memory <= GB)
        size = sum(file.stat().st_size for file in ledger.rglob("*") if file.is_file())
        yield Figure("the ledger", f"{found['ops']:,} ops in {size / 1e6:.1f} MB")
        for name, code in PEERS.items():
            yield Figure(name, cost(*measure("-c", f"FILE = {str(plain)!r}; {code}")[:2]))
        target = Path(scratch, "perfetto.json.gz")
        spent = cost(*measure(*COMMAND, "export", ledger, "-o", target)[:2])
        yield Figure("export", f"{spent}, for a file of {target.stat().st_size / 1e6:.1f} MB")


def dumps() -> Iterator[Figure]:
    """A made-up job in which one rank never comes to the last call."""
    groups = {"0": list(range(256))} | {
        str(1 + n): list(range(8 * n, 8 * n + 8)) for n in range(32)
    }
    calls = [
        [(group, "all_reduce", True) for _ in range(250) for group in ("0", str(1 + rank // 8))]
        + [("0", "all_reduce", False)] * (rank != 77)
        for rank in range(256)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        files = save_dumps(Path(scratch, "dumps"), groups, calls)
        spent = measure(*COMMAND, "import", files, "--ledger", Path(scratch, "ledger"), status=1)
    yield Figure("256 dumps of 500 calls", cost(*spent[:2]))


if __name__ == "__main__":
    run_parts(trace, dumps)
