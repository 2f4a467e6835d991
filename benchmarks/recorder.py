"""What recording costs, beside `torch.profiler.ExecutionTraceObserver` in the same process.

    python -m benchmarks.recorder [memory] [eager] [compiled] [size] [distilgpt2] [notary]

The recorder was tuned on GPT-2, and its compiled path also profiled on ResNet.
Times are medians over interleaved rounds.
"""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow as pa
import torch
import transformers
from torch.profiler import ExecutionTraceObserver

import opledger
from benchmarks.parts import Figure, run_parts
from opledger.audit import Charter, open_run
from opledger.node import Notary
from opledger.recorder import Recording
from opledger.storage.identity import identity
from opledger.storage.records import Enrolled, Exit
from opledger.storage.ring import Ring, create_ring
from opledger.storage.settings import Settings
from opledger.storage.store import Store

TEXT = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "vocab_size": 128}
TOKENS = {"input_ids": (tokens := torch.arange(32).view(2, 16)), "labels": tokens}
IMAGES = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}


def build(kind, config, **options):
    return getattr(transformers, kind)(getattr(transformers, config)(**options))


MODELS = {
    "GPT-2 (tuned on)": (lambda: build("GPT2LMHeadModel", "GPT2Config", **TEXT), TOKENS),
    "Llama": (
        lambda: build("LlamaForCausalLM", "LlamaConfig", **TEXT, intermediate_size=32),
        TOKENS,
    ),
    "BERT": (lambda: build("BertForMaskedLM", "BertConfig", **TEXT, intermediate_size=32), TOKENS),
    "ViT": (
        lambda: build(
            "ViTForImageClassification",
            "ViTConfig",
            **TEXT,
            intermediate_size=32,
            image_size=16,
            patch_size=4,
        ),
        IMAGES,
    ),
    "ResNet": (
        lambda: build(
            "ResNetForImageClassification",
            "ResNetConfig",
            embedding_size=8,
            hidden_sizes=[8] * 4,
            depths=[2] * 4,
            layer_type="basic",
        ),
        IMAGES,
    ),
}


def training_step(model, batch, compiled=False):
    optimizer = torch.optim.AdamW(model.train().parameters())
    forward = torch.compile(model) if compiled else model
    update = torch.compile(optimizer.step) if compiled == "with its optimizer" else optimizer.step

    def step():
        forward(**batch).loss.backward()
        update()
        optimizer.zero_grad()

    return step


@contextlib.contextmanager
def observed(folder):
    observer = ExecutionTraceObserver().register_callback(f"{folder}/trace.json")
    observer.start()
    yield
    observer.stop()
    observer.unregister_callback()


def notarise(folder, ring, pipe):
    notary = Notary()
    roster = [Enrolled(notary.enrol(), "cpu")]
    run = open_run(Store(folder), identity(), "benchmark", bytes(32), roster, Charter()).run
    with open(ring, "r+b") as memory:
        notary.start(Store(folder), run, 0, Ring(memory.fileno()), settings=Settings())
    pipe.send("sealing")
    notary.close(pipe.recv())


@contextlib.contextmanager
def recorded(folder):
    """As under `opledger run`, with the notary in another process and the default checks."""
    ring, (ours, theirs) = create_ring(), multiprocessing.Pipe()
    where = f"/proc/{os.getpid()}/fd/{ring}"
    notary = multiprocessing.get_context("forkserver").Process(
        target=notarise, args=(folder, where, theirs)
    )
    notary.start()
    ours.recv()
    with contextlib.closing(Recording(Ring(ring), 0, 1)):
        yield
    ours.send(Exit(0))
    notary.join()
    os.close(ring)


WAYS = {
    "plain": (contextlib.nullcontext, 2),
    "observer": (observed, 2),
    "from step 3": (recorded, 2),
    "from step 101": (recorded, 100),
}
"""Each with the steps that go first and are not counted. A run's start has the most checks."""


def milliseconds(step, steps, rounds, ways=WAYS):
    """The time of a step in each way."""
    times = {way: [] for way in ways}
    for _ in range(rounds):
        for way, (context, warm) in ways.items():
            with tempfile.TemporaryDirectory() as folder, context(folder):
                for _ in range(warm):
                    step()
                start = time.perf_counter()
                for _ in range(steps):
                    step()
                times[way].append((time.perf_counter() - start) / steps * 1e3)
    return times


def compare(compiled, target):
    for name, (make, batch) in MODELS.items():
        step = training_step(make(), batch, compiled)
        times = {way: statistics.median(each) for way, each in milliseconds(step, 20, 7).items()}
        plain, observer = times.pop("plain"), times.pop("observer")
        yield Figure(name, f"step {plain:.2f} ms, observer +{observer - plain:.2f}")
        for when, ours in times.items():
            share = (ours - plain) / (observer - plain)
            yield Figure(f"  {when}", f"+{ours - plain:.2f} ms, {share:.2f}", share <= target)
        torch.compiler.reset()


def eager():
    return compare(False, 0.40)


def compiled():
    with tempfile.TemporaryDirectory() as folder, opledger.record(folder):
        import torch._inductor.config  # noqa: F401  So that each model is compiled only once.
    for what in ("the model alone", "with its optimizer"):
        yield Figure("compiled", what)
        yield from compare(what, 0.25)


def size():
    for name, (make, batch) in MODELS.items():
        step = training_step(make(), batch)
        sizes = []
        for way in (observed, opledger.record):
            with tempfile.TemporaryDirectory() as folder:
                with way(folder):
                    for _ in range(100):
                        step()
                files = [file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()]
                if way is observed:
                    files = [pa.Codec("zstd", 3).compress(data) for data in files]
                sizes.append(sum(map(len, files)))
        theirs, ours = sizes
        text = f"observer {theirs / 1e3:,.0f} kB after zstd, ledger {ours / 1e3:,.0f} kB"
        yield Figure(name, f"{text}: {theirs / ours:.0f} times smaller", theirs >= 10 * ours)


def distilgpt2():
    """A 1% change is within this step's noise, so the same ops are also timed on tiny tensors."""
    config = transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    ways = {"plain": (contextlib.nullcontext, 1), "recorded": (recorded, 1)}
    tokens = torch.randint(128, (8, 128))
    model = transformers.AutoModelForCausalLM.from_config(config)
    times = milliseconds(training_step(model, {"input_ids": tokens, "labels": tokens}), 1, 5, ways)
    plain, ours = map(statistics.median, times.values())
    spread = statistics.stdev(times["plain"]) / plain
    yield Figure(f"a step of {plain:.0f} ms", f"{ours / plain - 1:+.1%}, noise {spread:.1%}")
    config.update({"n_embd": 24, "vocab_size": 128})
    tiny = training_step(transformers.AutoModelForCausalLM.from_config(config), TOKENS)
    before, after = map(statistics.median, milliseconds(tiny, 20, 7, ways).values())
    added = after - before
    yield Figure("its ops add", f"{added:.2f} ms, {added / plain:.2%}", added <= 0.01 * plain)


def notary():
    """From a full ring to signed files on disk, with the ops of real training steps."""
    from opledger.node import sealer

    make, batch = MODELS["Llama"]
    step, seconds, ops = training_step(make(), batch), [], []
    seal = sealer.Sealer._seal

    def timed(self, head, exit):
        start, before = time.perf_counter(), self._chain.heads[-1].ops
        seal(self, head, exit)
        seconds.append(time.perf_counter() - start)
        ops.append(self._chain.heads[-1].ops - before)

    sealer.Sealer._seal, sealer.SEAL_EVERY = timed, 1e9
    sealer.Sealer._run = lambda self: None  # Sealed at the end, with the workload stopped.
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(5):
            with opledger.record(folder):
                for _ in range(80):
                    step()
    rate = statistics.median(count / spent for count, spent in zip(ops, seconds, strict=True))
    yield Figure(f"segments of {ops[0]:,}", f"{rate / 1e6:.1f} million ops a second", rate >= 1e6)


def memory():
    """Recorder, notary and coordinator in one process, with a save every 250,000 ops or so.

    The tables of forms take some 10 million of these ops to fill.
    """
    weights, shapes, held = torch.ones(8, 8), 0, {}
    with tempfile.TemporaryDirectory() as folder, opledger.record(folder):
        for million in range(1, 21):
            for _ in range(4):
                for _ in range(1000):
                    torch.zeros(1, 0, shapes := shapes + 1)  # Forms that are never used again.
                    for _ in range(83):
                        weights = (weights @ weights).tanh_().mul(0.1)
                torch.save(weights, f"{folder}/weights.pt")
            held[million] = psutil.Process().memory_info().rss >> 20
    text = f"{held[1]}, {held[10]} and {held[20]} MiB"
    yield Figure("after 1, 10 and 20 million ops", text, held[20] <= 1.05 * held[10])


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    run_parts(memory, eager, compiled, size, distilgpt2, notary)
