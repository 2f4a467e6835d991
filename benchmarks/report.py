"""What `opledger report` takes, with its verification.

python -m benchmarks.report [ops] [devices]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.ledgers import SLOW_RANK, large_ledger
from benchmarks.parts import Figure, run_parts
from tests.analysis.report.logs import seal_cluster


def timed(*args):
    start = time.perf_counter()
    command = [sys.executable, "-m", "opledger", *map(str, args), "--json"]
    said = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    return time.perf_counter() - start, said


def report(ledger, *options):
    with tempfile.TemporaryDirectory() as folder:
        seconds, said = timed("report", ledger, "-o", page := Path(folder, "page.html"), *options)
        return seconds, page.stat().st_size / 1e6, said


def ops():
    with large_ledger() as (ledger, key):
        seconds, size, said = report(ledger, "--trust", key)
        alone, _ = timed("verify", ledger, "--trust", key)
    assert said["ok"], said["findings"]
    assert {each["device"] for each in said["stragglers"]} <= {SLOW_RANK}
    millions = f"{said['runs'][0]['ops'] / 1e6:.0f} million ops"
    yield Figure(millions, f"{seconds:.1f} s, and `verify` alone {alone:.1f} s", seconds <= 30)
    yield Figure("its page", f"{size:.2f} MB", size < 5)


def devices():
    """The logs are sealed and have no verdict, so their seals are checked and nothing derived."""
    with tempfile.TemporaryDirectory() as ledger:
        seal_cluster(ledger, 10_000, slow=7321)
        seconds, size, said = report(ledger)
    assert [each["device"] for each in said["stragglers"]] == [7321]
    yield Figure("10,000 devices", f"{seconds:.1f} s, {size:.2f} MB")


if __name__ == "__main__":
    run_parts(ops, devices)
