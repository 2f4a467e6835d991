"""The figures in docs/certifiers.md. From the repository's root: python -m benchmarks.certify

Name parts to run only those. Exits with 1 if a target is missed.
Times are the best of several runs, and rivals take turns.
"""

import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import handwritten_deeppoly as by_hand
from benchmarks.graphs import best, seconds
from benchmarks.parts import Figure, run_parts
from opledger.certify.certification import Margins, certify
from opledger.certify.compiler import Program, compile_certifier
from opledger.certify.evaluation import Evaluation
from opledger.certify.examples import Examples, examples_for
from opledger.certify.network import (
    Affine,
    Filters,
    Network,
    as_block,
    margin_matrices,
    written_out,
)
from opledger.certify.specification import METHODS, built_in
from opledger.certify.translate import network_of
from opledger.storage.robustness import Outcome
from tests.certify import networks
from tests.certify.networks import CONVOLUTIONAL, DENSE
from tests.graph.networks import MNIST, SHARED

BOTH = ("lower", "upper")


def program(method: str = "deeppoly") -> Program:
    return compile_certifier(built_in(method).certifier)


def mnist(name: str, count: int, radius: float) -> tuple[Network, Examples]:
    network, (points, labels) = networks.mnist_network(name), networks.mnist()
    return network, examples_for(network, points[:count], labels[:count], radius, (0, 1))


def random(model: Any, count: int, radius: float) -> tuple[Network, Examples]:
    network = network_of(model)
    points = np.random.default_rng(0).random((count, network.layers[0].size, 1))
    labels = Evaluation(network).scores(points)[0][..., 0].argmax(1)
    return network, examples_for(network, points, labels, radius)


def in_turns(functions: list[Callable[[], Any]], rounds: int) -> list[float]:
    """Each runs twice in a row, since the threads of the one before go on spinning for a while."""
    return np.min([[best(each, 2) for each in functions] for _ in range(rounds)], 0).tolist()


def bounds() -> Iterator[Figure]:
    worst, equal = {"auto_LiRPA": 0.0, "ConstraintFlow": 0.0}, []
    for name in (DENSE, CONVOLUTIONAL):
        for tool, method, radius, lower, upper, count in networks.references(name):
            network, examples = mnist(name, len(lower), radius)
            found = Margins(program(method), network, BOTH, rounding=False)(examples)
            worst[tool] = max(worst[tool], abs(found - [lower, upper]).max())
            outcomes = [each.outcome for each in certify(program(method), network, examples)]
            equal.append(outcomes.count(Outcome.CERTIFIED) == count)
    for (tool, difference), limit in zip(worst.items(), (1e-6, 1e-3), strict=True):
        yield Figure(f"largest difference from {tool}", f"{difference:.1e}", difference <= limit)
    yield Figure("equal counts, with rounding", f"{sum(equal)} of {len(equal)}", all(equal))


def _against_hand(name: str, network: Network, examples: Examples, rounds: int) -> Iterator[Figure]:
    """Both give both bounds in float64 on all cores. The hand-written one gets its best batch."""
    layers, margins = by_hand.layers_of(network), margin_matrices(examples.labels, network.classes)
    given = [torch.tensor(each) for each in (*examples.box((..., 0)), margins)]

    def theirs(batch: int) -> Any:
        parts = zip(*(each.split(batch) for each in given), strict=True)
        return torch.cat([by_hand.deeppoly(layers, *part) for part in parts], 1).numpy()

    def cold() -> Any:
        return Margins(program(), network, BOTH)(examples)

    exact, rounded = (Margins(program(), network, BOTH, each) for each in (False, True))
    assert abs(exact(examples) - theirs(1)).max() < 1e-9
    batches = [each for each in (1, 4, 16, 64) if each <= len(examples)]
    batch = min(batches, key=lambda each: seconds(partial(theirs, each)))
    runs = [partial(theirs, batch), partial(exact, examples), partial(rounded, examples), cold]
    rival, ours, *others = in_turns(runs, rounds)
    ratios = ", ".join(f"{each / rival:.2f}" for each in others)
    text = f"{ours * 1e3:.1f} ms / {rival * 1e3:.1f} ms = {ours / rival:.2f}"
    yield Figure(
        name, f"{text} (with rounding, and with planning too: {ratios})", ours <= 1.2 * rival
    )


def handwritten() -> Iterator[Figure]:
    yield from _against_hand("dense MNIST, 100 inputs", *mnist(DENSE, 100, 0.03), 9)
    yield from _against_hand("convolutional MNIST, 10", *mnist(CONVOLUTIONAL, 10, 0.1), 3)
    yield from _against_hand("dense MNIST, 1", *mnist(DENSE, 1, 0.03), 9)


def untuned() -> Iterator[Figure]:
    deep = networks.dense(widths=(784, *[200] * 6), classes=10)
    yield from _against_hand("six dense layers of 200, 16 inputs", *random(deep, 16, 0.002), 2)
    b = networks.Random(0)
    x = b.start(3, 32, 32)
    for filters, size, stride in ((8, 3, 1), (16, 4, 2), (32, 4, 2)):
        x = b.relu(b.conv(x, filters, size, stride, 1))
    colour = b.model(b.dense(b.relu(b.dense(x, 100)), 10))
    yield from _against_hand("three convolutions on 3x32x32, 4", *random(colour, 4, 0.002), 2)


def densely(network: Network) -> Network:
    """With each convolution as a matrix. Diagonals and zero blocks keep their structure."""
    layers = []
    for layer in network.layers:
        if isinstance(layer, Affine):
            weights = {
                source: written_out(as_block(each), layer.size, network.layers[source].size)
                for source, each in layer.weights.items()
                if isinstance(each, Filters)
            }
            layer = layer._replace(weights={**layer.weights, **weights})
        layers.append(layer)
    return network._replace(layers=tuple(layers))


def sparsity() -> Iterator[Figure]:
    network, examples = mnist(CONVOLUTIONAL, 10, 0.1)
    runs, peaks = [], []
    for make in (lambda: network, partial(densely, network)):
        tracemalloc.start()
        runs.append(partial(Margins(program(), make(), BOTH), examples))
        runs[-1]()
        peaks.append(tracemalloc.get_traced_memory()[1] / 2**20)
        tracemalloc.stop()
    (sparse, dense), share = in_turns(runs, 1), peaks[0] / peaks[1]
    text = f"{dense * 1e3:.0f} ms / {sparse * 1e3:.0f} ms = {dense / sparse:.1f}"
    yield Figure("time, dense over block-sparse", text, dense >= 2 * sparse)
    text = f"{peaks[0]:.0f} MiB / {peaks[1]:.0f} MiB = {share:.2f}"
    yield Figure("peak memory, block-sparse over dense", text, share <= 0.25)


def compiling() -> Iterator[Figure]:
    slowest = max(seconds(partial(program, method)) for method in METHODS)
    yield Figure("compiling the slowest specification", f"{slowest * 1e3:.1f} ms", slowest <= 1)
    model = networks.residual(shape=(3, 16, 16), filters=8, blocks=4, classes=10)
    for name, (network, examples) in {
        "convolutional MNIST": mnist(CONVOLUTIONAL, 10, 0.1),
        "four residual blocks on 3x16x16": random(model, 2, 0.001),
    }.items():
        taken = seconds(partial(Margins, program(), network))
        yield Figure(f"planning deeppoly for {name}", f"{taken * 1e3:.0f} ms")
        for method in METHODS:
            taken = best(partial(Margins(program(method), network), examples), 2) / len(examples)
            yield Figure(f"  {method}, for each input", f"{taken * 1e3:.2f} ms")


def command() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        x, y = Path(folder, "x.npy"), Path(folder, "y.npy")
        line = [sys.executable, "-m", "opledger", "certify", SHARED / MNIST, "--eps", "0.03"]
        line += ["--inputs", x, "--labels", y, "--clip", "0", "1"]
        for copies in (1, 100):
            for path, array in zip((x, y), networks.mnist(), strict=True):
                np.save(path, array.repeat(copies, 0))
            taken = best(partial(subprocess.run, line, check=True, capture_output=True), 2)
            yield Figure(f"opledger certify, {100 * copies:,} inputs", f"{taken:.2f} s")


if __name__ == "__main__":
    parts = (bounds, handwritten, untuned, sparsity, compiling, command)
    with_data = [part.__name__ for part in parts if part is not untuned]
    run_parts(*parts, skip=() if SHARED.is_dir() else with_data)
