"""The figures in docs/graphs.md. From the repository's root: python -m benchmarks.graphs [PART...]

Exits with 1 if a target is missed. Times are the best of several runs.
"""

import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.parts import Figure, run_parts
from opledger.graph.executor import Executor
from opledger.graph.files import load_graph, load_model
from opledger.graph.operators import NUMPY
from opledger.graph.profile import profile
from opledger.storage.rows import BLOCKS_PER_OP
from opledger.storage.segment import decode_segment
from opledger.summaries.declared import Checker, declare
from tests.graph import logs, networks
from tests.graph.networks import SHARED

TOLERANCE = 1e-4
"""The largest difference from onnxruntime, as a share of its largest output."""

LARGE = {"batch": 4, "tokens": 512, "width": 2048, "heads": 16}
SMALL = {"batch": 4, "tokens": 512, "width": 768, "heads": 12}


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def best(function: Callable[[], Any], runs: int = 5) -> float:
    return min(seconds(function) for _ in range(runs))


def answers(folder: Path) -> Iterator[Figure]:
    equal = 0
    for name, known in networks.KNOWN_ANSWERS.items():
        found = profile(load_graph(SHARED / name))
        calls = found.ops.get("stablehlo.all_reduce", 0)
        equal += (found.flops_by_category["tensor_math"], calls) == known
    total = len(networks.KNOWN_ANSWERS)
    yield Figure("known answers that are equal", f"{equal} of {total}", equal == total)
    command = [sys.executable, "-m", "opledger", "graph", str(SHARED / networks.LARGEST)]
    taken = best(partial(subprocess.run, command, check=True, capture_output=True), 3)
    yield Figure("opledger graph on the largest file", f"{taken:.2f} s", taken <= 3)


def onnxruntime(folder: Path) -> Iterator[Figure]:
    resnet = SHARED / "onnx/light_resnet50.onnx"
    paths = {
        "MNIST": SHARED / networks.MNIST,
        "ResNet-50": networks.with_random_weights(resnet, folder / "resnet.onnx"),
        "transformer block": networks.onnx_transformer_block(folder / "block.onnx", **SMALL),
    }
    for name, path in paths.items():
        model = load_model(path)
        inputs = networks.random_inputs(model)
        sides = [partial(Executor(*model), inputs)]
        sides.append(partial(networks.onnxruntime_session(path).run, None, inputs))
        error = networks.relative_error(*(side()[0] for side in sides))
        times = []
        for side in sides:
            time.sleep(0.5)  # The other side's threads spin for a while.
            times.append(best(side, 200 if name == "MNIST" else 8))
        ours, theirs = (1000 * each for each in times)
        value = f"error {error:.1e}; {ours:.3g} ms against {theirs:.3g}, {ours / theirs:.2f} times"
        yield Figure(f"{name} against onnxruntime", value, error <= TOLERANCE)


class Stopwatch:
    """NumPy, with the time that it spends in matrix products added up."""

    def __init__(self) -> None:
        self.products = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def matmul(self, *operands: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = np.matmul(*operands, **options)
        self.products += time.perf_counter() - start
        return result

    def outside(self, run: Callable[[], Any]) -> float:
        self.products = 0.0
        return seconds(run) - self.products


def bare_products(batch: int, tokens: int, width: int, heads: int) -> Callable[[], None]:
    """The block's eight products, on contiguous operands and into results that exist already."""
    rng, rows, many, narrow = (
        np.random.default_rng(0),
        batch * tokens,
        batch * heads,
        width // heads,
    )
    shapes = [
        *[((rows, width), (width, width))] * 4,
        ((many, tokens, narrow), (many, narrow, tokens)),
        ((many, tokens, tokens), (many, tokens, narrow)),
        ((rows, width), (width, 4 * width)),
        ((rows, 4 * width), (4 * width, width)),
    ]
    operands = [[networks.normal(rng, *shape) for shape in pair] for pair in shapes]
    products = [(a, b, a @ b) for a, b in operands]

    def run() -> None:
        for a, b, out in products:
            np.matmul(a, b, out=out)

    return run


def block(
    folder: Path, sizes: dict[str, int] = LARGE, spelled_out: bool = True
) -> Iterator[Figure]:
    """The targets apply to the large block with its attention spelled out."""

    def figure(name: str, value: str, met: bool) -> Figure:
        return Figure(
            f"width {sizes['width']}{'' if spelled_out else ', one attention op'}: {name}",
            value,
            met if sizes is LARGE and spelled_out else None,
        )

    model = networks.transformer_block(**sizes, spelled_out=spelled_out)
    inputs = networks.random_inputs(model)
    fused, bare = partial(Executor(*model), inputs), bare_products(**sizes)
    whole, products = np.min([(seconds(fused), seconds(bare)) for _ in range(5)], 0)
    value = f"{whole:.3f} s against {products:.3f}, {whole / products:.2f} times"
    yield figure("fused block against its bare products", value, whole <= 1.15 * products)

    def outside(fuse: bool, tile: int | None) -> float:
        watch = Stopwatch()
        executor = Executor(*model, machine=replace(NUMPY, xp=watch, tile=tile), fuse=fuse)
        return 1000 * min(watch.outside(partial(executor, inputs)) for _ in range(6))

    quick = outside(True, NUMPY.tile)
    for name, tile in (("whole arrays", None), ("tiles", NUMPY.tile)):
        slow = outside(False, tile)
        value = f"{quick:.1f} ms against {slow:.1f}, {slow / quick:.2f} times faster"
        shown = figure(
            f"time outside products, against unfused on {name}", value, slow >= 2 * quick
        )
        yield shown._replace(met=None) if tile else shown

    def peak(**options: bool) -> float:
        tracemalloc.start()
        Executor(*model, **options)(inputs)
        held = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return held / 1e6

    lean, kept = peak(), peak(fuse=False, reuse=False)
    value = f"{lean:.0f} MB against {kept:.0f}, {lean / kept:.2f} of it"
    yield figure("peak memory, against keeping every result", value, lean <= kept / 2)


def checker(folder: Path) -> Iterator[Figure]:
    import torch

    def train(steps: int) -> None:
        layer = partial(torch.nn.TransformerEncoderLayer, 16, 2, 32, batch_first=True)
        model = torch.nn.Sequential(*(layer() for _ in range(6)))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(steps):
            model(torch.randn(2, 8, 16)).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()

    # With no rows of spot checks and snapshots, the shorter log is the start of the longer.
    with mock.patch("opledger.recorder.pytorch.state.hook"):
        short, longer = (logs.record(folder, partial(train, n), spot_check=0) for n in (3, 4))
    declaration = declare([logs.segments(short)])
    log = _continued(longer, len(short.site), 2000)
    for size in (65_536, 8192):
        stored = list(logs.encoded(log, range(size, len(log.site), size)))

        def check(stored: list[Any] = stored) -> None:
            device = Checker(declaration)
            for each in stored:
                assert device.feed(decode_segment(*each)) is None
            assert device.steps == 2004

        rate = len(log.site) / best(check, 3) / 1e6
        name = f"decoding and checking {len(log.site):,} ops, in segments of {size:,}"
        yield Figure(name, f"{rate:.1f} million ops a second", rate >= 2)


def _continued(log: Any, start: int, steps: int) -> Any:
    """A recorded log with its last step, which begins at op `start`, repeated."""
    length, reads = len(log.site) - start, log.inputs[log.offsets[start] :]
    recent = reads > (start - length) * BLOCKS_PER_OP
    moved = reads + np.arange(1, steps + 1)[:, None] * recent * length * BLOCKS_PER_OP

    def repeated(column: Any) -> Any:
        return np.concatenate((column, np.tile(column[start:], steps)))

    return replace(
        log,
        **{name: repeated(getattr(log, name)) for name in ("site", "scope", "training", "time")},
        offsets=np.cumsum([0, *repeated(np.diff(log.offsets))]),
        inputs=np.concatenate((log.inputs, moved.ravel())),
    )


PARTS = {
    "answers": answers,
    "onnxruntime": onnxruntime,
    "block": block,
    "small-block": partial(block, sizes=SMALL),
    "attention-op": partial(block, spelled_out=False),
    "checker": checker,
}


def in_folder(part: Callable[[Path], Iterator[Figure]]) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        yield from part(Path(folder))


if __name__ == "__main__":
    skip = () if SHARED.is_dir() else ("answers", "onnxruntime")
    run_parts(skip=skip, **{name: partial(in_folder, part) for name, part in PARTS.items()})
