import contextlib
import copy
import gc
import json
import os
import random
import signal
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import opledger
from opledger.errors import UsageError
from opledger.recorder.pieces import MAX_PIECES, Pieces

MM = 2 * 8 * 8 * 8


def product():
    return torch.randn(8, 8) @ torch.randn(8, 8)


def train(model, optimizer, steps=3):
    for _ in range(steps):
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def test_a_row_says_what_ran_where_and_on_what(recorded):
    with recorded() as run:
        model = nn.Sequential(nn.Linear(8, 16), nn.Sequential(nn.ReLU(), nn.Linear(16, 2)))
        train(model, torch.optim.SGD(model.parameters(), 0.1), steps=1)
    rows = run.rows()
    first, second = (row for row in rows if row["op"] == "aten.addmm")
    assert json.loads(first["args"]) == {
        "self": "float32[16]",
        "mat1": "float32[4,8]",
        "mat2": "float32[8,16]",
    }
    assert json.loads(first["results"]) == ["float32[4,16]"]
    assert (first["category"], first["flops"], first["dtype"]) == ("tensor_math", 1024, "float32")
    (relu,) = (row for row in rows if row["op"] == "aten.relu")
    assert relu["inputs"] == first["outputs"]
    assert relu["outputs"][0] in second["inputs"]
    assert [
        (r["module"], r["phase"], r["training"]) for r in rows if r["category"] == "tensor_math"
    ] == [
        ("Sequential.0", "forward", True),
        ("Sequential.1.1", "forward", True),
        ("Sequential.1.1", "backward", True),
        ("Sequential.1.1", "backward", True),
        ("Sequential.0", "backward", True),
    ]
    assert [r["op"] for r in rows if r["phase"] == "optimizer"] == ["aten.add_"] * 4
    assert rows[0]["time"] < rows[-1]["time"]


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_training_gives_the_same_bits_with_and_without_recording(recorded, options):
    def weights():
        torch.manual_seed(1)
        layer = nn.TransformerEncoderLayer(8, 2, 16)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), layer)
        return train(model, torch.optim.AdamW(model.parameters(), **options)).state_dict()

    with recorded() as run:
        seen = weights()
    torch.testing.assert_close(seen, weights(), rtol=0, atol=0)
    assert run.gaps == set()


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_models_that_share_an_optimizer_do_not_share_a_lineage(recorded, options):
    with recorded() as run:
        a, b = nn.Linear(8, 2), nn.Linear(8, 32)
        optimizer = torch.optim.AdamW([*a.parameters(), *b.parameters()], **options)
        for _ in range(2):
            for model in (a, b):
                model(torch.randn(4, 8)).square().sum().backward()
            optimizer.step()
        torch.save(a.state_dict(), "a.pt")
        torch.save(b.state_dict(), "b.pt")
    assert run.lineages == [2 * 2 * (2 * 4 * 8 * width) for width in (2, 32)]
    assert run.gaps == set()


def test_an_op_on_lists_still_bumps_versions(recorded):
    with recorded():
        tensors = [torch.ones(2), torch.ones(2)]
        torch._foreach_add_(tensors, 1)
    assert [tensor._version for tensor in tensors] == [1, 1]


def test_kernels_that_conjugate_give_the_same_values(recorded):
    matrix = torch.randn(4, 4, dtype=torch.complex64)
    with recorded():
        seen = torch.linalg.pinv(matrix)
    assert torch.equal(seen, torch.linalg.pinv(matrix))


OVERWRITES = {
    "copy_": lambda old: old.copy_(torch.ones(8, 8)),
    "zero_": lambda old: old.zero_(),
    "fill_": lambda old: old.fill_(2),
    "normal_": lambda old: old.normal_(),
    "out": lambda old: torch.add(torch.ones(8, 8), 1, out=old),
    "_foreach_zero_": lambda old: (torch._foreach_zero_([old]), old)[1],
    "transposed": lambda old: old.t().zero_(),
    "in two halves": lambda old: (old[:4].zero_(), old[4:].zero_(), old)[2],
    "zeros_like": torch.zeros_like,
    "new_ones": lambda old: old.new_ones(3),
}
KEEPS = {
    "add_": lambda old: old.add_(1),
    "one half": lambda old: old[:4].zero_(),
    "a column": lambda old: (old[:, 0].zero_(), old[2].clone())[1],
    "index_put_": lambda old: old.index_put_((torch.tensor([0]),), torch.zeros(8)),
    ".data": lambda old: old.data.mul_(2),
    "_unsafe_view": lambda old: old.t().reshape(-1),
    "deepcopy": copy.deepcopy,
    "a parameter's data": lambda old: nn.Parameter(old).data,
    "a parameter's copy": lambda old: copy.deepcopy(nn.Parameter(old)),
    "a subclass's data": lambda old: (
        old.as_subclass(type("Tagged", (torch.Tensor,), {})).data.tolist() and old
    ),
    "set_": lambda old: torch.empty(0).set_(old),
    "share_memory_": lambda old: old.share_memory_(),
    "resize_": lambda old: old.resize_(100),
    "sparse": lambda old: old.to_sparse().mul_(2).coalesce(),
    "csr": lambda old: old.to_sparse_csr().to_dense(),
    "mkldnn": lambda old: old.to_mkldnn().relu_().to_dense(),
    "nested": lambda old: torch.nested.as_nested_tensor([old, old[:2]]).sin().to_padded_tensor(0),
    "jagged": lambda old: (
        torch.nested.as_nested_tensor([old, old[:2]], layout=torch.jagged).sin().values()
    ),
    "quantized": lambda old: torch.quantize_per_tensor(old, 0.1, 0, torch.qint8).dequantize(),
    "fft": lambda old: torch.fft.rfft(old),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", OVERWRITES | KEEPS)
def test_a_result_depends_on_an_old_value_only_if_it_reads_or_keeps_it(recorded, name):
    with recorded() as run:
        torch.save((OVERWRITES | KEEPS)[name](product()), "x.pt")
    assert run.lineages == [MM if name in KEEPS else 0]


def test_parts_of_a_shared_buffer_keep_their_own_writers(recorded):
    with recorded() as run:
        buffer = torch.zeros(3, 8, 8)
        for part in range(3):
            buffer[part] = product()
        torch.save(buffer[1].clone(), "one.pt")
        torch.save(buffer[1:].sum(), "two.pt")
        torch.save(buffer[1], "view.pt")  # The file holds the whole storage.
    assert run.lineages == [MM, 2 * MM, 3 * MM]


def test_the_map_of_writers_agrees_with_one_entry_per_byte():
    rng = random.Random(0)
    pieces, oracle = Pieces(0), [0] * 40
    for block in range(1, 500):
        start, end = sorted(rng.sample(range(41), 2))
        assert set(pieces.read(start, end)) == set(oracle[start:end])
        start, end = sorted(rng.sample(range(41), 2))
        pieces.write(start, end, block)
        oracle[start:end] = [block] * (end - start)


def test_a_buffer_with_too_many_writers_keeps_them_all_and_says_so(recorded):
    with recorded() as run:
        buffer = torch.zeros(MAX_PIECES + 10)
        buffer[0] = product().sum()
        for at in range(1, len(buffer)):
            buffer[at] = at
        torch.save(buffer, "x.pt")
    assert (run.lineages, run.gaps) == ([MM], {("merged-writes", "")})


def test_freed_memory_makes_no_false_edge(recorded):
    with recorded() as run:
        for _ in range(1000):
            torch.ones(4).neg()
    rows = run.rows()
    assert len({block for row in rows for block in row["outputs"]}) == 2000
    assert [row["inputs"] for row in rows[1::2]] == [row["outputs"] for row in rows[::2]]


def test_the_recorder_keeps_no_tensor_or_module_alive(recorded):
    gc.disable()
    try:
        with recorded():
            model = nn.Linear(8, 8)
            result = model(torch.ones(8))
            alive = [weakref.ref(result.untyped_storage()), weakref.ref(model)]
            del result, model
            assert [ref() for ref in alive] == [None, None]
    finally:
        gc.enable()


def test_batch_norm_writes_its_statistics_in_training_only(recorded):
    with recorded() as run:
        norm = nn.BatchNorm1d(8)
        norm(product())
        norm.eval()(product())
        torch.save(norm.running_var, "x.pt")
    assert run.lineages == [MM]


def test_a_product_of_meta_or_fake_tensors_counts_nothing(recorded):
    with recorded() as run:
        torch.ones(8, 8, device="meta") @ torch.ones(8, 8, device="meta")
        nn.Linear(8, 8, device="meta").weight.detach().mul_(2)
        with torch._subclasses.FakeTensorMode():
            product()
    assert run.rows() == []


def test_inference_mode_counts_the_same_and_gives_the_same_bits(recorded):
    model, x = nn.Linear(64, 32), torch.randn(8, 64)
    with recorded() as run, torch.inference_mode():
        seen = model(x).softmax(-1).reshape(-1)
    assert run.tensor_math == 32_768
    assert not any(row["training"] for row in run.rows())
    assert torch.equal(seen, model(x).softmax(-1).reshape(-1))


def test_ops_on_other_threads_are_recorded(recorded):
    with recorded() as run:
        results = []
        threads = [
            threading.Thread(target=lambda: results.extend(product() for _ in range(50)))
            for _ in range(4)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        torch.save(results[::2], "x.pt")
    assert (run.tensor_math, run.lineages) == (200 * MM, [100 * MM])


def test_a_thread_from_an_earlier_recording_is_recorded_again(recorded):
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            with recorded() as run:
                torch.save(pool.submit(product).result(), "x.pt")
            assert (run.lineages, run.gaps) == ([MM], set())
            pool.submit(product).result()


def test_a_thread_from_before_any_recording_is_a_gap(recorded):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(product).result()
        with recorded() as run:
            product()
    assert run.gaps == {("unrecorded", "A thread that started before recording")}


class CallsSuper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return super().__torch_dispatch__(func, types, args, kwargs or {})


class StopsDispatch(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", [CallsSuper, StopsDispatch])
def test_a_subclass_with_data_of_its_own_is_recorded(recorded, kind):
    with recorded() as run:
        result = torch.Tensor._make_subclass(kind, product()) @ torch.ones(8, 8)
        torch.save(result.untyped_storage(), "x.pt")
    assert (run.lineages, run.gaps) == ([2 * MM], set())


@pytest.mark.filterwarnings("ignore")
def test_packed_weights_are_a_gap(recorded):
    with recorded() as run:
        torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)))(product())
    assert ("unrecorded", "Dataflow through the objects of quantized.linear_dynamic") in run.gaps


def test_a_generators_state_is_no_data_from_the_host(recorded):
    with recorded() as run:
        torch.save([product(), torch.get_rng_state(), torch.random.get_rng_state()], "x.pt")
    assert (run.lineages, run.gaps) == ([MM], set())


def test_loader_workers_leave_the_log_intact_and_their_data_is_a_gap(recorded):
    with recorded() as run:
        data = torch.utils.data.TensorDataset(torch.randn(64, 8))
        for (batch,) in torch.utils.data.DataLoader(data, 16, num_workers=2):
            batch @ torch.ones(8, 2)
    assert (run.tensor_math, run.gaps) == (2 * 64 * 8 * 2, {("from-host", "float32")})


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_a_signal_handler_waits_for_the_op_and_its_own_ops_are_recorded(recorded, error):
    def handler(*_):
        torch.save((weights @ weights).clone(), "x.pt")
        if error:
            raise error

    @torch.library.custom_op(f"tests::interrupted_{bool(error)}", mutates_args=["out"])
    def interrupted(a: torch.Tensor, out: torch.Tensor) -> None:
        signal.raise_signal(signal.SIGUSR1)
        out.copy_(a)

    with recorded() as run, pytest.raises(error) if error else contextlib.nullcontext():
        before = signal.signal(signal.SIGUSR1, handler)
        assert signal.getsignal(signal.SIGUSR1) is handler
        weights = torch.zeros(8, 8)
        interrupted(product(), weights)
    assert signal.signal(signal.SIGUSR1, before) is handler
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert run.lineages == [2 * MM]


def test_a_bare_fork_is_a_gap(recorded):
    with recorded() as run:
        if not (pid := os.fork()):
            torch.ones(2).neg()
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
    assert (run.rows("op = 'aten.neg'"), run.gaps) == ([], {("child-process", "")})


def test_a_child_process_is_a_gap(recorded):
    with recorded() as run:
        child = torch.multiprocessing.get_context("fork").Process(target=product)
        child.start()
        child.join()
    assert (child.exitcode, run.tensor_math, run.gaps) == (0, 0, {("child-process", "")})


@pytest.mark.parametrize(
    ("command", "is_gap"),
    [
        ([sys.executable, "-S", "-c", ""], True),
        (["env", "A=1", sys.executable, "-S", "-c", ""], True),
        (f"cd .;'{sys.executable}' -S -c ''", True),
        (["sh", "train.sh"], True),
        (["cat", "train.sh", "train.py"], False),
        ("echo /usr/include/python3.11", False),
        (["cp", "./train.py", "copy.py"], False),
        (["ls", "-l", sys.executable], False),
        ([sys.executable, "--version"], False),
        (f"'{sys.executable}' -m pip --version 2>/dev/null | cat", False),
        (f"cat ./train.py | '{sys.executable}' -S", True),
        (f"ls\n'{sys.executable}' -S -c ''", True),
        ("cp train.py copy.py && ./train.py", True),
    ],
)
def test_a_command_is_a_gap_if_it_runs_a_script(recorded, folder, command, is_gap):
    for name in ("train.sh", "train.py"):
        (folder / name).write_text("#!/bin/sh\n")
    (folder / "train.py").chmod(0o755)
    starts = [lambda line: os.system(line)] * isinstance(command, str)
    for start in [*starts, lambda args: subprocess.call(args=args, shell=isinstance(args, str))]:
        with recorded() as run:
            assert start(command) == 0
            product()
        assert run.gaps == ({("child-process", "")} if is_gap else set())


@pytest.mark.parametrize("spawn", ["posix_spawn", "posix_spawnp"])
def test_so_is_one_that_is_spawned_directly(recorded, spawn):
    with recorded() as run:
        os.waitpid(getattr(os, spawn)(sys.executable, ["name", "-V"], os.environ), 0)
        product()
    assert run.gaps == set()
    with recorded() as run:
        os.waitpid(getattr(os, spawn)(sys.executable, ["name", "-S", "-c", ""], os.environ), 0)
        product()
    assert run.gaps == {("child-process", "")}


def test_weights_that_pass_through_numpy_show_in_the_gaps_and_the_ceiling(recorded):
    with recorded() as run:
        model = nn.Linear(8, 16, bias=False)
        train(model, torch.optim.SGD(model.parameters(), 0.1))
        torch.save(torch.from_numpy(np.array(model.weight.detach().numpy())).clone(), "x.pt")
    (saved,) = run.session.checkpoints
    assert (saved.lineage.total, saved.unclaimed) == (0, 3 * 2 * 1024)
    assert saved.ceiling > saved.unclaimed
    assert {code for code, _ in run.gaps} == {
        "to-host",
        "from-host",
        "unclaimed-flops",
        "unknown-ancestry",
    }
    assert saved.at_least


def test_data_from_the_host_has_unknown_ancestry_as_weights_and_not_as_a_batch(recorded):
    with recorded() as run:
        fresh, filled = nn.Linear(8, 16), nn.Linear(8, 16)
        with torch.no_grad():
            filled.weight.copy_(torch.from_numpy(np.ones((16, 8))).float())
        for model in (fresh, filled):
            model(torch.from_numpy(np.ones((32, 8), "f")).clone().div_(255)).sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            torch.save(model.state_dict(), "x.pt")
    assert [saved.at_least for saved in run.session.checkpoints] == [False, True]


@pytest.mark.parametrize(
    "read",
    [
        lambda: (torch.from_numpy(np.ones(128, "f")) - torch.ones(1)) * 0.5,
        lambda: torch.from_file("weights.bin", size=128),
    ],
    ids=["rescaled", "from_file"],
)
def test_rescaled_or_mapped_weights_have_unknown_ancestry(recorded, read):
    np.ones(128, "f").tofile("weights.bin")
    with recorded() as run:
        model = nn.Linear(8, 16, bias=False)
        model.load_state_dict({"weight": read().view(16, 8)})
        train(model, torch.optim.SGD(model.parameters(), 0.1))
        torch.save(model.state_dict(), "x.pt")
    assert run.session.checkpoints[0].at_least
    assert ("from-host", "float32") in run.gaps


@pytest.mark.parametrize(
    "use",
    [
        lambda batch, w: (batch * w[:8]).square().sum(),
        lambda batch, w: torch.cat([batch, w.view(16, 8)]).square().sum(),
        lambda batch, w: batch.view(-1).dot(w).square(),
    ],
    ids=["scaled", "joined", "dot"],
)
def test_a_normalised_batch_gives_no_unknown_ancestry(recorded, use):
    with recorded() as run:
        optimizer = torch.optim.SGD([w := torch.randn(128, requires_grad=True)], 0.1, 0.9)
        use((torch.from_numpy(np.ones((16, 8), "f")) - 0.5) / 2, w).backward()
        optimizer.step()
        torch.save([w, optimizer.state_dict()], "x.pt")
    assert run.gaps == {("from-host", "float32")}


def test_memory_stays_flat_under_activation_checkpointing_with_the_collector_off(recorded):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    storages = []
    gc.disable()
    try:
        with recorded() as run:
            for _ in range(100):
                x = torch.randn(4, 8)
                storages.append(weakref.ref(x.untyped_storage()))
                checkpoint(model, x, use_reentrant=False).sum().backward()
            assert sum(storage() is not None for storage in storages) == 1
            torch.save([p.grad for p in model.parameters()], "x.pt")
    finally:
        gc.enable()
    # The first pass is thrown away, and the second stops before the last product.
    assert (run.lineages, run.session.checkpoints[0].unclaimed) == ([100 * 4 * 512], 100 * 2 * 512)


def test_a_label_round_trips(recorded):
    label = 'a "b" \\ \n<script>'
    with recorded() as run:
        nn.Sequential(OrderedDict({label: nn.ReLU()}))(torch.ones(1))
    assert run.rows()[-1]["module"] == f"Sequential.{label}"


def test_reading_memory_that_nothing_wrote_is_a_gap_that_names_the_op(recorded):
    with recorded() as run:
        torch.empty(8).mul_(0)
        torch.empty(8).sin()
    assert run.gaps == {("unwritten-read", "aten.sin")}


@torch.library.custom_op("tests::blend", mutates_args=())
def blend(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


@torch.library.custom_op("tests::counted", mutates_args=["out"])
def counted(a: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(a @ a)


def test_an_unknown_op_runs_keeps_its_dataflow_and_is_a_gap_until_it_has_a_formula(recorded):
    opledger.register_formula("tests.counted", lambda form: 2 * form.args["a"].shape[0] ** 3)
    with recorded() as run:
        out = torch.zeros(8, 8)
        counted(blend(product(), product()), out)
        torch.save(out, "x.pt")
    assert (run.lineages, run.gaps) == ([3 * MM], {("opaque-op", "tests.blend")})


def test_a_ledger_holds_no_value_and_forms_stay_few(recorded):
    with recorded() as run:
        model = nn.Linear(8, 2)
        train(model, torch.optim.AdamW(model.parameters(), lr=0.0123456), steps=20)
        torch.full((3,), 987654321).add(987654321).clamp(max=987654321)
    rows = run.rows()
    assert len({(row["op"], row["args"]) for row in rows}) < 40
    assert not any("123456" in row["args"] or "987654321" in row["args"] for row in rows)


def test_recording_leaves_no_hook_behind_and_can_start_again(recorded):
    before = dict(vars(torch.Tensor)), dict(vars(torch.serialization))
    with recorded():
        kept = product().repeat(2, 2)
        with pytest.raises(UsageError, match="recorded already"), opledger.record():
            pass
    assert before == (dict(vars(torch.Tensor)), dict(vars(torch.serialization)))
    assert torch._C._len_torch_dispatch_stack() == 0
    with recorded() as run:
        torch.save(kept + 1, "x.pt")
    assert run.lineages == [0]
    assert run.gaps == {("from-host", "float32"), ("unknown-ancestry", "outside PyTorch")}
