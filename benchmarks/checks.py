"""False alarms, planted faults, and what the checks cost.

python -m benchmarks.checks [alarms] [faults] [cost]
"""

import collections
import tempfile
import time
from pathlib import Path
from random import Random

import torch
import transformers

import opledger
from benchmarks.parts import Figure, run_parts
from opledger.graph.spot import Sample, judge
from opledger.recorder.pytorch.spot import sampler
from opledger.recorder.pytorch.state.snapshots import Snapshots
from opledger.recorder.pytorch.state.stamps import Stamps
from tests.commands import spawn
from tests.recorder import wrong_kernels
from tests.recorder.state import planted

ROOT = Path(__file__).parents[1]
MODEL = "distilbert/distilgpt2"
SAMPLES = 100_000


def prose(count):
    """Tokens of this project's own docs."""
    text = "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt")
    return tokens.input_ids[0, :count]


def honest_work(dtype, tokens):
    """A step of the trained model, and products and convolutions over 16,384 of its activations."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    batch = tokens[:64].view(2, 32)
    model(batch, labels=batch).loss.backward()
    block, hidden = model.transformer.h[0], model.transformer.wte(tokens).detach()
    inputs = block.ln_2(hidden).detach()
    weight, bias = block.mlp.c_fc.weight[:, :64], block.mlp.c_fc.bias[:64]
    activations = block.mlp.act(torch.addmm(bias, inputs, weight)).detach()
    for terms in (1024, 4096, 16384):
        inputs[:terms, :128].T @ activations[:terms]
        activations[:terms].T @ activations[:terms]
        activations[:terms].sum(0)
    convolution = torch.nn.Conv2d(64, 32, 3, padding=1, dtype=dtype)
    images = activations.T.reshape(64, 16, 32, 32).transpose(0, 1).requires_grad_()
    convolution(images).square().sum().backward()


def alarms():
    """Each op is sampled many times over, at other entries."""
    tokens, dtypes = prose(16384), (torch.float32, torch.bfloat16, torch.float16)
    assert len(tokens) == 16384
    judged, repeats, random = collections.defaultdict(list), 1, Random(0)

    def sample(self, seq, op, named, result, is_steady):
        for _ in range(repeats):
            cut = sampler.PLANS[op].cut(named, result, random)
            operands = tuple(map(sampler._in_float64, cut.operands))
            found = judge(
                Sample(cut.kind, cut.precision, operands, sampler._in_float64(cut.result))
            )
            judged[cut.precision.result] += [found] * bool(found.entries)

    original, sampler.Sampler._sample = sampler.Sampler._sample, sample
    while (done := sum(map(len, judged.values()))) < SAMPLES:
        repeats = -(-(SAMPLES - done) // done) if done else 1
        for dtype in dtypes:
            with tempfile.TemporaryDirectory() as folder, opledger.record(folder, spot_check=1):
                honest_work(dtype, tokens)
    sampler.Sampler._sample = original
    for name, found in judged.items():
        wrong, entries = sum(f.is_wrong for f in found), sum(f.entries for f in found)
        text = f"{wrong} false alarms in {len(found):,} samples of {entries:,} entries"
        closest = max(each.excess for each in found)
        yield Figure(name, f"{text}, the closest at {closest:.2f} of the limit", not wrong)


def faults():
    """Real runs of three ranks at default settings. The fault begins in step 4 of 6, on rank 1."""
    with tempfile.TemporaryDirectory() as folder:
        env = planted.environment(folder) | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
        scripts = dict.fromkeys(["none", *planted.EXPECTED], planted.__file__)
        for fault, script in (
            dict.fromkeys(wrong_kernels.FAULTS, wrong_kernels.__file__) | scripts
        ).items():
            result = spawn(
                "run", "-n", 3, "--json", "--ledger", fault, script, fault, cwd=folder, env=env
            )
            named = {(f["code"], *f["devices"]) for f in result.json["findings"]}
            shown = "; ".join(" ".join(map(str, each)) for each in sorted(named))
            blamed = {tuple(devices) for _, *devices in named}
            yield Figure(fault, shown or "passed", blamed == (set() if fault == "none" else {(1,)}))


def cost():
    """A 1% change is within a step's noise, so this adds up the time spent inside the checks."""
    spent = collections.Counter()

    def timed(name, method):
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = method(*args, **kwargs)
            spent[name] += time.perf_counter() - start
            return result

        return call

    sampler.Sampler.look = timed("spot checks", sampler.Sampler.look)
    # Not the step's hooks themselves, which count frames, and would do nothing under a wrapper.
    for owner, name in ((Stamps, "look"), (Snapshots, "_storages"), (Snapshots, "_log")):
        setattr(owner, name, timed("snapshots", getattr(owner, name)))
    model, tokens = (
        transformers.AutoModelForCausalLM.from_pretrained(MODEL),
        prose(1024).view(8, 128),
    )
    with tempfile.TemporaryDirectory() as folder, opledger.record(folder):
        optimizer = torch.optim.AdamW(model.train().parameters())
        for step in range(1, 9):
            start = time.perf_counter()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds, checks = time.perf_counter() - start, spent.total()
            share = checks / (seconds - checks)
            parts = ", ".join(f"{name} {each * 1e3:.0f} ms" for name, each in spent.items())
            yield Figure(f"step {step}", f"{seconds:.1f} s, {parts}: {share:.2%}", share <= 0.01)
            spent.clear()


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    run_parts(alarms, faults, cost)
