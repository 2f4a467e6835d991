"""Lineages of real parallel training, against FLOPs derived from the models' shapes."""

import pytest

from tests.commands import opledger, spawn, sql
from tests.recorder import workloads
from tests.recorder.workloads import BATCH, HIDDEN, STEPS, WIDTH

PRODUCT = 2 * BATCH * WIDTH * HIDDEN
STEP = 5 * PRODUCT
"""Two products forward, two weight gradients, and the second layer's input gradient."""
DDP = 2 * STEPS * STEP
ROUTER = 2 * BATCH * WIDTH * 2
SMALL, LARGE = 2 * 4 * 4 * 4, 2 * 4 * 8 * 4
FROM_ALL = ("all_reduce", "all_reduce_async", "reduce", "all_gather", "all_gather_tensor")
FROM_ALL += ("gather", "reduce_scatter", "reduce_scatter_tensor", "all_to_all")

ON_TWO = {
    "ddp_allreduce.pt": DDP,
    "ddp_fp16.pt": DDP,
    # From the third step, each weight's gradient takes two rank-1 products on each rank to
    # compress, and one on the saver to restore.
    "ddp_powersgd.pt": DDP + 2 * (2 * 2 + 1) * (2 * WIDTH * HIDDEN),
    "ddp_accumulation.pt": 2 * DDP,
    "ddp_compiled.pt": DDP,
    "fsdp.pt": DDP,
    "frozen_teacher.pt": 2 * DDP + 2 * STEPS * 2 * PRODUCT,
    "tensor_parallel.pt": STEPS * STEP,
    "tensor_parallel_compiled.pt": STEPS * STEP,
    "dtensor_product_0.pt": 262_144,
    "dtensor_product_1.pt": 262_144,
    "pipeline": STEPS * (2 * STEP + PRODUCT),
    "experts": DDP + 2 * STEPS * 2 * ROUTER,
    # The first layer does not depend on the last step's gradient for the second.
    "received.pt": STEPS * STEP - PRODUCT,
    "from_anyone.pt": STEPS * STEP - PRODUCT,
    "broadcast_object.pt": STEPS * STEP,
    "gathered_object.pt": STEPS * STEP,
    **{f"collective_{name}.pt": SMALL + LARGE for name in FROM_ALL},
    "collective_broadcast.pt": LARGE,
    "collective_scatter.pt": LARGE,
    "collective_broadcast_root.pt": SMALL,
    "collective_barrier.pt": SMALL,
    "averaged_copy.pt": DDP,
    "sharded": DDP,
    "asynchronous": DDP + 2 * STEP,
}
ON_FOUR = {
    "hybrid.pt": DDP,
    "sharded_resume.pt": ON_TWO["asynchronous"] + 4 * STEP,
    "subgroup_0.pt": 2 * STEP,
    "subgroup_1.pt": 2 * 2 * STEP,
}


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workloads")
    on_two = """ddp_hooks ddp_accumulation ddp_compiled fsdp frozen_teacher tensor_parallel
        tensor_parallel_compiled dtensor_product pipeline experts messages each_collective
        averaged_copy sharded_save gan rollback"""
    for ranks, names in ((2, on_two), (4, "hybrid sharded_resume subgroups")):
        result = spawn("run", "-n", ranks, workloads.__file__, *names.split(), cwd=folder)
        assert result.status == 0, result.err + result.out
    return folder / "ledger"


@pytest.fixture(scope="module")
def saved(ledger):
    shown = opledger("lineage", ledger, "--json").json
    assert sorted(c["path"] for c in shown) == sorted([*ON_TWO, *ON_FOUR, "gan.pt", "rollback.pt"])
    return {c["path"]: c for c in shown}


@pytest.mark.parametrize("path", ON_TWO | ON_FOUR)
def test_lineage_equals_the_training_flops(saved, path):
    assert saved[path]["flops_by_category"]["tensor_math"] == (ON_TWO | ON_FOUR)[path]
    assert (saved[path]["flops_unclaimed"], saved[path]["at_least"]) == (0, False)


def test_a_gans_discarded_gradients_and_a_rollback_are_unclaimed(saved):
    background = 2 * STEPS * STEP  # Training went on during the asynchronous save.
    critic, maker = 2 * STEP, STEP + 4 * PRODUCT
    discarded = 2 * STEPS * 2 * PRODUCT  # The critic's weight gradients in the maker's step.
    figures = [
        (saved[path]["flops_by_category"]["tensor_math"], saved[path]["flops_unclaimed"])
        for path in ("gan.pt", "rollback.pt")
    ]
    assert figures == [
        (2 * STEPS * (critic + maker), background + discarded),
        (2 * 3 * STEP, background + discarded + 2 * 4 * STEP),
    ]


def test_the_runs_verify_with_no_other_gap(ledger):
    report = opledger("verify", ledger, "--json").json
    assert report["findings"] == []
    assert {gap["code"] for gap in report["gaps"]} == {"unclaimed-flops", "unsampled"}
    unsampled = {gap["subject"] for gap in report["gaps"] if gap["code"] == "unsampled"}
    assert unsampled - {"aten.bmm"} == {"A compiled region", "aten.mm", "aten.addmm"}  # In regions.


def test_a_sharded_folder_is_one_checkpoint_and_loads_on_another_number_of_ranks(ledger, saved):
    assert (saved["sharded"]["devices"], len(saved["sharded"]["digests"])) == ([0, 1], 4)
    assert saved["sharded_resume.pt"]["parents"] == [saved["asynchronous"]["checkpoint"]]
    named = opledger("lineage", ledger, ledger.parent / "sharded", "--json").json
    assert [c["path"] for c in named] == ["sharded"]


def test_an_asynchronous_saves_ceiling_leaves_out_the_training_beside_it(saved):
    evaluation = 5 * 2 * PRODUCT
    added = saved["asynchronous"]["flops_ceiling"] - saved["sharded"]["flops_ceiling"]
    assert 2 * (STEP + evaluation) <= added < 2 * 2 * (STEP + evaluation)


def test_an_uneven_all_to_all_is_logged_with_its_sizes(ledger):
    rows = sql(ledger, "select distinct sends from calls where kind = 'all_to_all'")
    assert any(len(set(row["sends"])) > 1 for row in rows)
