"""The figures in docs/traces.md. From the repository's root: python -m benchmarks.traces [FOLDER]

PyTorch's own observer writes a trace of 1 GB, which is kept if a folder is given. Each measurement
is a process of its own. Exits with 1 if a target is missed.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.analysis.traces.made import save_dumps

GB = 10**9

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


def measure(name: str, *command: object, status: int = 0) -> tuple[float, int, bytes]:
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE)
    output = child.stdout.read()
    _, ended, usage = os.wait4(child.pid, 0)
    seconds, memory = time.perf_counter() - start, usage.ru_maxrss << 10
    assert os.waitstatus_to_exitcode(ended) == status, name
    print(f"{name:48} {seconds:6.1f} s {memory / 1e6:8,.0f} MB", flush=True)
    return seconds, memory, output


def prepare(folder: Path) -> tuple[Path, Path]:
    plain, packed = folder / "trace.json", folder / "trace.json.gz"
    if not packed.exists():
        # In a process of its own: a child's peak memory starts at its parent's.
        code = f"from benchmarks.traces import *; observe(Path({str(plain)!r}))"
        subprocess.run([sys.executable, "-c", code], check=True)
        with plain.open("rb") as source, gzip.open(packed, "wb", 1) as target:
            target.writelines(iter(lambda: source.read(1 << 20), b""))
    return plain, packed


def dumps(folder: Path) -> tuple[object, ...]:
    """The command that imports a made-up job in which one rank never comes to the last call."""
    groups = {"0": list(range(256))} | {
        str(1 + n): list(range(8 * n, 8 * n + 8)) for n in range(32)
    }
    calls = [
        [(group, "all_reduce", True) for _ in range(250) for group in ("0", str(1 + rank // 8))]
        + [("0", "all_reduce", False)] * (rank != 77)
        for rank in range(256)
    ]
    files = save_dumps(folder / "dumps", groups, calls)
    return "-m", "opledger", "import", files, "--ledger", folder / "stalled"


def main(folder: Path, scratch: Path) -> bool:
    plain, packed = prepare(folder)
    os.environ["XDG_CONFIG_HOME"] = str(scratch)
    print(f"A trace of {plain.stat().st_size / 1e6:,.0f} MB")
    met, times = True, []
    for file in (plain, packed):
        ledger = scratch / file.suffix
        command = ("-m", "opledger", "import", file, "--ledger", ledger, "--json")
        seconds, memory, output = measure(f"opledger import {file.name}", *command)
        found = json.loads(output)
        expected = int(plain.with_suffix(".flops").read_text())
        assert found["flops_by_category"]["tensor_math"] == expected
        met &= memory <= GB
        times.append(seconds)
    size = sum(file.stat().st_size for file in ledger.rglob("*") if file.is_file())
    print(f"  {found['ops']:,} ops, in a ledger of {size / 1e6:.1f} MB")
    for name, code in PEERS.items():
        seconds, _, _ = measure(name, "-c", f"FILE = {str(plain)!r}; {code}")
        print(f"  the import takes {times[0] / seconds:.2f} times as long")
    target = scratch / "perfetto.json.gz"
    measure("opledger export", "-m", "opledger", "export", ledger, "-o", target)
    print(f"  {target.stat().st_size / 1e6:.1f} MB")
    measure("opledger import, 256 dumps of 500 calls", *dumps(scratch), status=1)
    print(f"Importing 1 GB in 1 GB of memory: {'met' if met else 'MISSED'}")
    return met


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        kept = Path(sys.argv[1] if sys.argv[1:] else temporary)
        kept.mkdir(exist_ok=True)
        sys.exit(not main(kept, Path(temporary)))
