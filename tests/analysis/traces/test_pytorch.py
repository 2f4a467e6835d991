"""What the installed PyTorch writes. The recorder, on the same program, is the oracle."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.profiler import ExecutionTraceObserver, record_function

import opledger
from opledger.analysis.traces.schemas import KINDS_FILE
from tests.analysis.traces.test_dumps import backdate, edit
from tests.commands import script, sql


@contextlib.contextmanager
def observed(file):
    observer = ExecutionTraceObserver().register_callback(str(file))
    observer.start()
    try:
        yield
    finally:
        observer.stop()
        observer.unregister_callback()


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.Sequential(nn.Embedding(9, 16), layer), torch.randint(9, (3, 5)), False


def convolutions():
    layers = nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6), nn.ReLU(True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.ConvTranspose2d(6, 2, 2)), torch.randn(2, 4, 8, 8), False


def mixed_precision():
    class Product(nn.Linear):
        def forward(self, x):
            return torch.einsum("bi,bj->ij", super().forward(x), torch.mm(x, self.weight))

    return Product(8, 8), torch.randn(4, 8), True


@pytest.mark.parametrize("make", [transformer, convolutions, mixed_precision])
def test_a_training_step_counts_as_the_recorder_counts_it(make, load, tmp_path):
    model, batch, autocast = make()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=make is transformer)

    def step():
        with torch.autocast("cpu", enabled=autocast), record_function('a "label" with \\ and\né'):
            loss = model(batch).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with observed(tmp_path / "trace.json"):
        step()
    with opledger.record(tmp_path / "recorded"):
        step()
    found = load(tmp_path / "trace.json")
    assert (found["faults"], list(found["gap"])) == ([], [("imported", "execution traces")])
    query = "select category, phase, sum(flops) from ops where flops > 0 group by all order by all"
    assert sql(found["ledger"], query) == sql(tmp_path / "recorded", query)
    query = "select op, dtype, args, results from ops where category = 'tensor_math' order by seq"
    assert sql(found["ledger"], query) == sql(tmp_path / "recorded", query)


def test_ops_under_vmap_count_for_every_sample(load, tmp_path):
    weight, batch = torch.ones(4, 4), torch.ones(7, 4, 4)
    sparse = weight.to_sparse()

    def step():
        torch.func.vmap(lambda x: torch.addmm(x, x @ x, weight).mv(x[0]).relu())(batch)
        torch.func.vmap(torch.func.grad(lambda x: (x @ x).sum()))(batch)
        sparse @ weight

    with observed(tmp_path / "trace.json"):
        step()
    with opledger.record(tmp_path / "recorded"):
        step()
    query = "select op, sum(flops) from ops where flops > 0 group by all order by all"
    assert sql(load(tmp_path / "trace.json")["ledger"], query) == sql(tmp_path / "recorded", query)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("is_first", [True, False])
def test_an_op_that_the_observer_drops_is_a_gap_and_passes_no_limit(is_first, load, tmp_path):
    dense = torch.ones(3, 8)
    nested = torch.nested.nested_tensor([dense, dense[:2]])
    with observed(tmp_path / "trace.json"):
        is_first or dense.relu()
        nested.relu()
    (policy := tmp_path / "policy.toml").write_text("max_run_flops = 1e25")
    found = load(tmp_path / "trace.json", "--policy", policy)
    assert [subject for code, subject in found["gap"] if code == "unrecorded"] == [
        "What the observer left out, such as ops on strided nested tensors,"
    ]
    assert found["faults"] == [("unchecked-limit", [])]


@pytest.mark.skipif(
    torch.__version__.partition("+")[0] not in KINDS_FILE.read_text().partition("\n")[0],
    reason="the table of kinds was written with another PyTorch",
)
def test_the_table_of_kinds_is_the_recorders():
    from tests.analysis.traces.kinds import text

    assert KINDS_FILE.read_text() == text()


RANK = """
    import os, sys, time
    import torch, torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.profiler import ExecutionTraceObserver

    rank, store = int(sys.argv[1]), "file://" + os.path.abspath("store")
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 4, bias=False))
    observer = ExecutionTraceObserver().register_callback(f"traces/{rank}.json")
    observer.start()
    for _ in range(20):
        model(torch.ones(5, 8)).sum().backward()
        work = dist.all_reduce(torch.ones(1 << 16), async_op=True)
        torch.nn.functional.linear(torch.ones(2, 3), torch.ones(4, 3))
        work.wait()
    left = DTensor.from_local(torch.ones(3, 8), mesh, [Shard(0)])
    (left @ DTensor.from_local(torch.ones(8, 2), mesh, [Replicate()])).full_tensor()
    data = torch.ones(6)
    dist.broadcast(data, 1)
    (dist.recv if rank else dist.send)(data, 1 - rank, tag=3)
    dist.all_to_all_single(torch.ones([4, 8][rank]), data, [[2, 2], [4, 4]][rank], [2, 4])
    dist.scatter(data, None if rank else [data.clone(), data.clone()], 0)
    dist.barrier()
    observer.stop()
    observer.unregister_callback()

    time.sleep(0.2)
    dumps = torch._C._distributed_c10d
    open(f"well/dump_{rank}", "wb").write(dumps._dump_fr_trace())
    work = dist.all_reduce(data, async_op=True) if rank == 0 else None
    open(f"stalled/dump_{rank}", "wb").write(dumps._dump_fr_trace())
    open(f"json/dump_{rank}.json", "wb").write(dumps._dump_fr_trace_json())
    while not os.path.exists("json/dump_0.json"):
        time.sleep(0.01)
    (work or dist.all_reduce(data, async_op=True)).wait()
    time.sleep(0.2)
    os._exit(0)
"""


def test_two_real_ranks_on_gloo(load, refusal, folder):
    for name in ("traces", "well", "stalled", "json"):
        (folder / name).mkdir()
    command, env = [sys.executable, script(folder, RANK)], {"TORCH_FR_BUFFER_SIZE": "500"}
    ranks = [subprocess.Popen([*command, str(r)], env=os.environ | env) for r in range(2)]
    assert [rank.wait(200) for rank in ranks] == [0, 0]

    found = load("traces")
    assert (found["faults"], list(found["gap"])) == ([], [("imported", "execution traces")])
    # Calls that end in the background scramble the observer's parents, and a DTensor's product
    # appears with the global shapes too.
    step = 2 * (2 * 5 * 8 * 4) + 2 * 2 * 3 * 4
    assert found["flops_by_category"]["tensor_math"] == 2 * (20 * step + 2 * 3 * 8 * 2)
    kinds = sql(found["ledger"], "select distinct kind from calls order by 1")
    expected = "all_gather all_reduce all_to_all barrier broadcast message scatter"
    assert [row["kind"] for row in kinds] == expected.split()
    assert load("well")["faults"] == []
    assert load("stalled")["faults"] == load("json")["faults"] == [("stalled", [1])]
    edit(folder / "stalled/dump_1", lambda dump: backdate(dump, 3600))
    assert "older than the rest: stalled/dump_1." in refusal("stalled")
