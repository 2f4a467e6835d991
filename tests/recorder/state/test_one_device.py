"""Snapshots and read-back where no replica can help."""

import contextlib
import gc
import gzip
import io
import json
import pickle
import threading
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import opledger
from opledger.audit import History
from opledger.recorder import readback
from opledger.recorder.pytorch import state as hooks
from opledger.recorder.pytorch.state import messages, prints, snapshots, stamps
from opledger.storage.store import Store
from tests.commands import sql
from tests.recorder.state.planted import flip, numpy_write
from tests.recorder.workloads import batch, mlp, train
from tests.recorder.writers import WRITERS


def record(script, **options):
    """The codes of the findings, their words, and the figures."""
    with opledger.record(**options) as run:
        script()
    verdict = History(Store(run.ledger)).read([run.run]).runs[run.run].verdicts[-1]
    words = " ".join(finding.message for finding in run.findings)
    return [finding.code for finding in run.findings], words, verdict.conclusion.checks


def trained(before, fault, after, **options):
    def script():
        model = mlp()
        optimizer = train(model, torch.optim.AdamW(model.parameters()), before) if before else None
        optimizer = optimizer or torch.optim.AdamW(model.parameters())
        fault(model[0].weight)
        for _ in range(after):
            model(batch()).sum().backward()
            optimizer.step()

    return record(script, **options)


@pytest.fixture(autouse=True)
def in_a_folder(folder):
    pass


@pytest.mark.parametrize(
    ("before", "fault", "after"),
    [
        (0, numpy_write, 2),
        (2, numpy_write, 2),
        (35, numpy_write, 2),
        (0, flip, 1),
        (2, flip, 2),
        (2, flip, 0),
    ],
)
def test_a_write_with_no_op_is_found_whatever_follows_it(before, fault, after):
    codes, words, _ = trained(before, fault, after)
    assert codes == ["changed-without-op"]
    assert "On rank 0, Sequential.0.weight changed" in words


def test_an_op_on_the_weight_does_not_hide_a_write_through_numpy():
    codes, _, _ = trained(35, lambda w: (numpy_write(w), w.detach().clamp_(-1, 1)), 1)
    assert codes == ["changed-without-op"]


def test_a_view_made_before_training_is_watched_at_every_step():
    def script():
        model = mlp()
        view = model[2].bias.detach().numpy()[1:]
        optimizer = train(model, steps=37)
        view[0] = 0
        train(model, optimizer, 1)

    assert record(script)[0] == ["changed-without-op"]


def test_the_timer_looks_at_steps_that_their_number_would_not(monkeypatch):
    monkeypatch.setattr(snapshots, "DENSE", 2)
    assert trained(5, flip, 1)[0] == []
    assert trained(5, flip, 1, snapshot_every="0.0001s")[0] == ["changed-without-op"]


def test_a_write_inside_a_closure_is_found():
    def script():
        model = mlp()
        optimizer = train(model, steps=1)
        optimizer.step(closure=lambda: (model(batch()).sum().backward(), flip(model[0].weight)))

    assert record(script)[0] == ["changed-without-op"]


def test_an_optimizer_of_the_scripts_gets_the_arguments_that_it_was_given():
    class Own(torch.optim.SGD):
        def step(self, closure):
            return closure

    with opledger.record():
        model = mlp()
        assert Own(model.parameters()).step(model) is model


def test_a_module_that_outlives_its_finalizer_is_no_error():
    def script():
        train(model := mlp(), steps=1)
        model[0].__del__()
        return model

    kept = []
    assert record(lambda: kept.append(script()))[0] == []


def test_a_write_by_apply_is_no_finding():
    def clip(weight):
        weight.data.apply_(lambda value: max(value, 0))

    assert trained(1, clip, 1)[0] == []


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("during", ["look", "save"])
def test_a_write_on_another_thread_is_no_finding(writer, during):
    def script():
        def meanwhile(result):
            monkeypatch.undo()
            stack.enter_context(WRITERS[writer](model[0].weight.detach()))
            return result

        model = mlp()
        optimizer, at, exact = train(model, steps=1), prints.Prints.at, hooks.exact_hash
        with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as monkeypatch:
            if during == "look":
                monkeypatch.setattr(prints.Prints, "at", lambda places: at(meanwhile(places)))
                optimizer.step()
            else:
                monkeypatch.setattr(hooks, "exact_hash", lambda span: meanwhile(exact(span)))
                torch.save(model[0].weight, "weight.pt")

    assert record(script)[0] == []


def test_a_frozen_weight_is_looked_at_when_its_model_is_freed():
    def script():
        model = mlp()
        model[0].requires_grad_(False)
        train(model, torch.optim.SGD(model[2].parameters(), 0.1))
        flip(model[0].weight)
        del model
        gc.collect()

    assert record(script)[0] == ["changed-without-op"]


def test_a_save_at_its_usual_interval_shows_a_change_of_optimizer_state(monkeypatch):
    monkeypatch.setattr(snapshots, "DENSE", 2)

    def script():
        model, optimizer = mlp(), None
        for is_last in (False, True):
            optimizer = train(model, optimizer, 5)
            if is_last:
                flip(optimizer.state[model[0].weight]["exp_avg"])
            torch.save(optimizer.state_dict(), "state.pt")
        train(model, optimizer, 1)

    codes, words, _ = record(script)
    assert codes == ["changed-without-op"]
    assert "AdamW's exp_avg changed" in words


def test_a_declared_write_is_no_finding():
    def declared(weight):
        numpy_write(weight)
        opledger.declare("add", [weight], [weight])

    assert trained(2, declared, 2)[0] == []


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_honest_updates_of_every_kind_raise_no_alarm():
    def script():
        model = nn.Sequential(nn.LazyLinear(16), nn.BatchNorm1d(16), nn.LSTM(16, 16))
        average, loss = None, lambda model, x: model(x)[0].sum()
        for options in ({"fused": True}, {"foreach": True}):
            model(batch())
            train(model[:2], torch.optim.AdamW(model.parameters(), **options))
            average = average or torch.optim.swa_utils.AveragedModel(model)
            average.update_parameters(model)
            model.load_state_dict(average.module.state_dict())
            model[0].weight.data = model[0].weight.data * 2
            model[0].bias.data.zero_()
        search = torch.optim.LBFGS(model.parameters(), max_iter=2)
        search.step(lambda: (value := loss(model, batch()), value.backward())[0])
        model.half().float().share_memory()
        torch.save(model, "model.pt")
        train(torch.fx.symbolic_trace(mlp()))
        train(torch.jit.script(mlp()))
        odd = [nn.Parameter(each) for each in (torch.eye(4).to_sparse(), torch.empty(0))]
        torch.optim.SGD([*odd, nn.Parameter(torch.ones(4, device="meta"))]).step()

    codes, _, figures = record(script)
    assert codes == []
    assert figures["buffers_compared"] > 0


def test_training_on_several_threads_raises_no_alarm():
    def script():
        weight = nn.Parameter(torch.ones(512, 512))
        weight.grad = torch.ones(512, 512)

        def work():
            optimizer = torch.optim.SGD([weight], 0.1)
            for _ in range(20):
                optimizer.step()

        threads = [threading.Thread(target=work) for _ in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))

    assert record(script)[0] == []


@pytest.mark.slow
@pytest.mark.parametrize("fault", [flip, lambda weight: None])
def test_a_compiled_optimizer_is_looked_at_too(fault):
    def script():
        torch.compiler.reset()
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters())

        @torch.compile
        def step(x):
            model(x).sum().backward()
            optimizer.step()

        for number in range(4):
            step(batch())
            if number == 1:
                fault(model[0].weight)

    codes, _, figures = record(script)
    assert codes == ["changed-without-op"] * (fault is flip)
    assert figures["snapshots"] >= 4


def test_the_ledger_holds_digests_that_another_run_cannot_match():
    def script():
        torch.manual_seed(0)
        train(mlp())

    digests = []
    for ledger in ("one", "two"):
        record(script, ledger=ledger)
        rows = sql(ledger, "select detail from ops where op = 'opledger.digest'")
        digests.append({json.loads(row["detail"])["digest"] for row in rows})
    assert len(digests[0]) >= 4
    assert not digests[0] & digests[1]


def to_open_file(state):
    with open("saved", "wb") as file:
        file.write(b"a header")
        torch.save(state, file)
    with open("saved", "rb") as file:
        file.read(8)
        torch.load(file)


def to_buffer(state):
    torch.save(state, buffer := io.BytesIO())
    buffer.seek(0)
    torch.load(buffer)


def to_slices(state):
    safetensors.torch.save_file(state, "saved")
    with safetensors.safe_open("saved", "pt") as file:
        for name in state:
            file.get_slice(name)[...]


FORMATS = {
    "path": lambda state: (torch.save(state, "saved"), torch.load("saved", mmap=True)),
    "open file": to_open_file,
    "buffer": to_buffer,
    "safetensors": lambda state: (
        safetensors.torch.save_file(state, "saved"),
        safetensors.torch.load_file("saved"),
    ),
    "slices": to_slices,
    "bytes": lambda state: safetensors.torch.load(safetensors.torch.save(state)),
    "sharded": lambda state: (
        dcp.save(state, checkpoint_id="saved"),
        dcp.load(state, checkpoint_id="saved"),
    ),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing")
@pytest.mark.parametrize("name", FORMATS)
def test_a_file_is_held_against_memory_as_it_is_saved_and_loaded(name, monkeypatch):
    def script():
        FORMATS[name](mlp().state_dict())

    codes, _, figures = record(script)
    assert (codes, figures["tensors_read_back"], figures["tensors_not_read_back"]) == ([], 8, 0)

    # Storage that gives back each tensor one byte out of place.
    hash_at = readback.Contents._hash
    monkeypatch.setattr(readback.Contents, "_hash", lambda c, at, size: hash_at(c, at + 1, size))
    assert sorted(record(script, ledger="faulty")[0]) == ["corrupt-load", "corrupt-save"]


def test_a_file_is_reread_no_more_than_once_however_it_is_made_or_read(monkeypatch):
    def script():
        torch.save(list(torch.randn(20, 8)), "views.pt")
        safetensors.torch.save_file({str(n): torch.randn(8) for n in range(20)}, "alike")
        for name in range(20):
            with safetensors.safe_open("alike", "pt") as file:
                file.get_tensor(str(name))

    hash_at, hashed = readback.Contents._hash, []
    monkeypatch.setattr(readback.Contents, "_hash", lambda *at: hashed.append(at) or hash_at(*at))
    assert record(script)[2]["tensors_read_back"] == len(hashed) == 1 + 20 + 20


class Spoils:
    """Pickled after the weight, and so before that is written."""

    def __init__(self, weight):
        self.weight = weight

    def __reduce__(self):
        flip(self.weight)
        return int, ()


def test_a_bit_that_flips_on_its_way_to_or_from_a_file_is_found():
    def script():
        torch.save([weight := torch.ones(64), Spoils(weight)], "saved.pt")
        torch.load("saved.pt", lambda storage, _: flip(storage) or storage, weights_only=False)

    codes, words, _ = record(script)
    assert sorted(codes) == ["corrupt-load", "corrupt-save"]
    assert "1 of the tensors that rank 0 saved to saved.pt differ" in words


class Pickles:
    def __reduce__(self):
        return pickle.loads, (pickle.dumps(torch.ones(7)),)


def test_what_cannot_be_read_back_is_counted_and_no_finding():
    def script():
        torch.save([weight := torch.randn(64), Pickles(), torch.empty(0)], "nested.pt")
        torch.load("nested.pt", weights_only=False)
        torch.save(weight, "old.pt", _use_new_zipfile_serialization=False)
        torch.load("old.pt")
        with gzip.open("packed.pt", "wb") as file:
            torch.save(weight, file)
        with torch.serialization.skip_data():
            torch.save(weight, "hollow.pt")
        with (
            zipfile.ZipFile("nested.pt") as old,
            zipfile.ZipFile("deflated.pt", "w", zipfile.ZIP_DEFLATED) as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name))
        torch.load("deflated.pt", weights_only=False)
        safetensors.torch.save_file({"a": weight, "b": torch.randn(32)}, "two.safetensors")
        with safetensors.safe_open("two.safetensors", "pt") as file:
            file.get_slice("a")[:32]

    codes, _, figures = record(script)
    assert (codes, figures["tensors_read_back"], figures["tensors_not_read_back"]) == ([], 6, 7)


class Event:
    """Of a device that runs behind the host."""

    def __init__(self, device):
        self.asked = 0

    def query(self):
        self.asked += 1
        return self.asked > 3


@pytest.fixture
def on_a_device(monkeypatch):
    for module in (prints, stamps):
        monkeypatch.setattr(module, "on_host", lambda storage: False)
    monkeypatch.setattr(prints, "event_after", Event)


@pytest.mark.parametrize("fault", [flip, lambda weight: torch.save(weight, "saved.pt")])
def test_the_path_for_devices_finds_the_same_without_waiting(on_a_device, fault):
    codes, _, figures = trained(2, fault, 2)
    assert codes == ["changed-without-op"] * (fault is flip)
    assert figures["snapshots"] >= 5


def test_a_devices_fingerprint_follows_each_bit_and_no_alignment(on_a_device):
    def of(data, start=0):
        storage = torch.from_numpy(np.pad(data, (start, 3))).untyped_storage()
        return prints.Prints([prints.Span(storage, start, start + len(data))]).values

    random = np.random.default_rng(0)
    for size in (1, 7, 8 * prints.LANES, 8 * prints.LANES + 1, 50_001):
        data = random.integers(256, size=size, dtype=np.uint8)
        assert of(data) == of(data, 3) == of(data, 8)
        for at in (0, size - 1, *random.integers(size, size=5)):
            changed = data.copy()
            changed[at] ^= 1 << random.integers(8)
            assert of(changed) != of(data)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_write_with_no_op_is_found_on_a_gpu():
    def script():
        with torch.device("cuda"):
            optimizer = train(model := mlp())
            with torch._C._DisableTorchDispatch():
                model[0].weight.data[0, 0] += 1
            train(model, optimizer)
        torch.save(model.state_dict(), "saved.pt")

    assert record(script)[0] == ["changed-without-op"]


def test_looks_and_samples_are_dense_at_first_and_never_stop():
    due = [step for step in range(20_000) if snapshots.is_due(step)]
    assert due[:36] == [*range(33), 48, 64, 96]
    assert set(np.diff(due[-100:])) == {snapshots.SPARSEST}

    sampled = [number for number in range(1, 200_000) if messages.is_sampled(number, 12345 << 40)]
    assert sampled[: messages.DENSE] == list(range(1, messages.DENSE + 1))
    late = np.array([number for number in sampled if number > 72_000])
    assert len(late) == pytest.approx(128_000 / messages.SPARSEST, rel=0.02)
    for period in range(2, 40):  # Each of a step's calls gets its turn.
        assert len(set(late % period)) == period
