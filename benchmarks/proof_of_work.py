"""The proof of work against its targets. The exit status is 1 if one that was measured is missed.

The CPU rows use one thread and need a C compiler. The GPU rows use the first visible card.
"""

import argparse
import ctypes
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.parts import OUTCOMES
from opledger.attest import (
    Attestor,
    DeviceInfo,
    Prover,
    Sizes,
    Transcript,
    arithmetic,
    attest,
    challenge,
    check,
    derive,
    judge,
    pool,
    take_inventory,
    tree,
)
from opledger.attest.gpu import Gpu
from opledger.attest.gpu.layout import BLOCK_ROWS
from opledger.attest.messages import Fill, Open, Sweep
from opledger.attest.sizes import FULL, SMALL
from opledger.attest.terms import TERMS, Terms
from opledger.cli.devices import host_line
from opledger.cli.terminal import table

ROOT, PROVER_ID = bytes(32), b"benchmark"
NONCES = (b"\1" * 32, b"\2" * 32, b"\3" * 32)

# Both operands are read along their rows, the order that suits a plain loop best.
PLAIN_KERNEL = """
void multiply(int* c, const signed char* a, const signed char* b, int m, int n, int k) {
    for (int i = 0; i < m; ++i)
        for (int j = 0; j < n; ++j) {
            int sum = 0;
            for (int l = 0; l < k; ++l) sum += a[i * k + l] * b[j * k + l];
            c[i * n + j] = sum;
        }
}
"""

GPU_TARGETS = {
    "GPU: the fill, against bare cuBLAS int8": 0.85,
    "GPU: the sweeps, against copy bandwidth": 0.80,
    "GPU: memory proven": 0.90,
}


class Row(NamedTuple):
    measure: str
    figure: str
    target: str = ""
    met: bool | None = None


def seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The median time, after one run that warms up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def plain_operations_per_second() -> float:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "plain.so")
        command = ["cc", "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", str(library)]
        subprocess.run(command, input=PLAIN_KERNEL, text=True, check=True)
        multiply = ctypes.CDLL(str(library)).multiply
    m, n, k = 256, SMALL.n, SMALL.k
    a, b = derive.operand_rows(ROOT, "A", 0, m, k), derive.operand_rows(ROOT, "B", 0, n, k)
    c = np.empty((m, n), np.int32)
    taken = seconds(lambda: multiply(c.ctypes, a.ctypes, b.ctypes, m, n, k))
    assert np.array_equal(c, arithmetic.product(a, b))
    return 2 * m * n * k / taken


class ForesightedPool:
    """Right in only the tiles that will be opened, which takes knowing the last nonce.

    The verifier cannot tell, so a CPU can make a transcript of a whole card's size this way.
    """

    def __init__(self, seed: bytes, sizes: Sizes) -> None:
        self._sizes = sizes
        opened = derive.samples(seed, NONCES[2], sizes)[0]
        self._tiles = {index: pool.tile(seed, sizes, index) for index in opened}

    def leaf(self, key: bytes, position: int) -> bytes:
        values = np.zeros(tree.LEAF_VALUES, "<i4")
        for index, tile in self._tiles.items():
            if index // tree.LEAF_VALUES == position:
                (value,) = arithmetic.sweep(tile[np.newaxis], derive.vector(key))
                values[index % tree.LEAF_VALUES] = value
        return values.tobytes()

    def digests(self, key: bytes) -> list[bytes]:
        digests = [bytes(tree.DIGEST_BYTES)] * tree.leaf_count(self._sizes.tiles)
        for position in {index // tree.LEAF_VALUES for index in self._tiles}:
            digests[position] = tree.digest(key, self.leaf(key, position))
        return [b"".join(digests)]


def full_size_transcript() -> Transcript:
    sizes, prover = FULL.within(72 << 30), Prover(PROVER_ID, 0, pool=ForesightedPool)
    filled = prover.answer(Fill(NONCES[0], ROOT, sizes))
    commitments = filled.commitment, *prover.answer(Sweep(NONCES[1])).commitments
    return Transcript(sizes, NONCES, commitments, prover.answer(Open(NONCES[2])).openings, 1, 1, 1)


def checking_seconds(transcript: Transcript) -> float:
    def work() -> None:
        assert check(transcript, root=ROOT, prover_id=PROVER_ID, slot=0) is None

    return seconds(work)


def cpu_rows() -> Iterator[Row]:
    plain, prover = plain_operations_per_second(), Prover(PROVER_ID, 0)
    ours = SMALL.operations / seconds(lambda: prover.answer(Fill(NONCES[0], ROOT, SMALL)))
    yield Row("Plain triple loop", f"{plain / 1e9:.1f} GOPS")
    figure = f"{ours / 1e9:.0f} GOPS, {ours / plain:.1f} times"
    yield Row("CPU prover's whole fill", figure, "20 times", ours >= 20 * plain)
    taken = checking_seconds(full_size_transcript())
    yield Row("Checking a proof of 72 GiB", f"{taken:.2f} s", "0.5 s", taken <= 0.5)
    (short,) = challenge(lambda request: [prover.answer(request)], root=ROOT, provers=1)
    yield Row("Checking a short proof", f"{checking_seconds(short) * 1e3:.1f} ms")


def bare_rates(device: DeviceInfo, sizes: Sizes, repeats: int) -> tuple[float, float]:
    """Operations a second of cuBLAS alone, and bytes a second read and written by a copy.

    The operands are the proof's random ones and each run is long, because a card draws more power
    on those, and slows down under a lasting load.
    """
    from cupy.cuda import runtime

    gpu, sizes = Gpu(device), sizes.within(16 * BLOCK_ROWS * sizes.n)
    with closing(gpu.reserve(sizes)) as reservation:
        card, at, half = gpu.card, reservation.layout, sizes.pool_bytes // 2
        reservation(ROOT, sizes)
        rows = at.block_rows

        def multiply() -> None:
            for _ in range(repeats):
                card.multiply(at.product, at.a, at.b, rows, sizes.n, sizes.k)
            card.read(at.product, 4)

        def copy() -> None:
            for _ in range(repeats):
                runtime.memcpy(at.pool + half, at.pool, half, runtime.memcpyDeviceToDevice)
            runtime.deviceSynchronize()

        operations = 2 * rows * sizes.n * sizes.k * repeats / seconds(multiply, 3)
        return operations, 2 * half * repeats / seconds(copy, 3)


def gpu_rows(device: DeviceInfo, terms: Terms = TERMS, repeats: int = 500) -> Iterator[Row]:
    operations, copied = bare_rates(device, terms.gpu, repeats)
    judgement = judge(attest([Attestor(device).answer], root=ROOT, terms=terms), terms=terms)
    for finding in judgement.findings:
        yield Row(finding.message, finding.code, "no finding", False)
    if (proven := judgement.devices[0].proven) is None:
        return
    pairs = (
        (proven.tops, operations / 1e12, "TOPS"),
        (proven.bytes_per_second / 1e9, copied / 1e9, "GB/s"),
        (proven.memory_bytes / 2**30, (device.memory_bytes or math.nan) / 2**30, "GiB"),
    )
    for (measure, target), (reached, of, unit) in zip(GPU_TARGETS.items(), pairs, strict=True):
        figure = f"{reached:,.1f} of {of:,.1f} {unit}, {reached / of:.1%}"
        yield Row(measure, figure, f"{target:.0%}", reached / of >= target)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="fail if there is no GPU")
    required, inventory = parser.parse_args().gpu, take_inventory()
    if required and not inventory.gpus:
        parser.error(f"there is no GPU: {inventory.absence}")
    print(f"Host: {host_line(inventory.host)}")
    print(f"GPU: {inventory.gpus[0].name if inventory.gpus else inventory.absence}\n")
    with threadpool_limits(1):
        rows = list(cpu_rows())
    if inventory.gpus:
        rows += gpu_rows(inventory.gpus[0])
    else:
        rows += (Row(name, "not measured", f"{target:.0%}") for name, target in GPU_TARGETS.items())
    table(["Measure", "Figure", "Target", ""], ([*row[:3], OUTCOMES[row.met]] for row in rows))
    return int(any(row.met is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())
