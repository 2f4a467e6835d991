"""What verifying a ledger on S3 costs when each request takes 20 ms.

    python -m benchmarks.storage

It needs `weed` on PATH. The other way is to download the ledger with `pyarrow.fs.copy_files`, and
verify the copy.
"""

import os
import tempfile
import time
from pathlib import Path

from pyarrow import fs

from benchmarks.parts import Figure, run_parts
from opledger.audit import verify
from opledger.storage.identity import trusted_keys
from opledger.storage.store import Store
from tests.s3 import Relay, client, seaweed
from tests.simulator import Simulator

DELAY = 0.02
SHAPES = [(1, 1, 2), (1, 1, 300), (1, 32, 10), (40, 1, 2)]
"""Runs, devices, and segments for each device."""


def write(folder, runs, devices, segments):
    for _ in range(runs):
        sim, weights = Simulator(folder, devices), None
        for _ in range(segments - 1):
            weights = sim.train(5, weights)
            sim.seal()
        sim.save([weights[0]])
        sim.close()


def seconds(location):
    start = time.perf_counter()
    assert verify(Store(location), trusted_keys()).ok
    return time.perf_counter() - start


def download(relay, ledger, folder, like):
    for inside, _, _ in os.walk(like):
        Path(folder, os.path.relpath(inside, like)).mkdir(parents=True, exist_ok=True)
    start, remote = time.perf_counter(), client(relay.endpoint.rpartition(":")[2])
    fs.copy_files(ledger[5:], str(folder), source_filesystem=remote)
    return time.perf_counter() - start


def s3():
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        with seaweed() as port:
            relay = Relay(port)
            os.environ |= relay.environment
            relay.delay = DELAY
            for shape in SHAPES:
                folder, ledger = f"{scratch}/{shape}", relay.ledger()
                write(folder, *shape)
                fs.copy_files(folder, ledger[5:], destination_filesystem=relay.direct)
                local = min(seconds(folder) for _ in range(2))
                copied = download(relay, ledger, f"{folder}-copy", folder)
                copied += seconds(f"{folder}-copy")
                relay.requests.clear()
                remote, files = seconds(ledger), len(Store(folder).files(""))
                yield Figure(
                    f"{shape[0]} runs of {shape[1]} devices, {files} files",
                    f"folder {local:.2f} s, S3 {remote:.2f} s in {len(relay.requests)} requests, "
                    f"download and verify {copied:.2f} s",
                )


if __name__ == "__main__":
    run_parts(s3)
