"""A lineage that the recorder gets wrong is never wrong in silence.

Each op of a real training run loses its edges in turn, as if the recorder had misread it.
"""

import dataclasses

import pytest
import torch
from torch import nn

from opledger.recorder.pytorch import handlers
from opledger.recorder.pytorch.roles import Kind, name_of

CHECKS = {"unclaimed-flops", "unwritten-read", "from-host"}


def train():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.Sequential(nn.Embedding(20, 16), layer, nn.Linear(16, 20))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        tokens = torch.randint(20, (4, 8))
        nn.functional.cross_entropy(
            model.train()(tokens).flatten(0, 1), tokens.flatten()
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model.eval()(tokens)
    torch.save(model.state_dict(), "model.pt")


def lose_inputs(patch, op):
    roles_of = handlers.roles_of
    patch.setattr(
        handlers,
        "roles_of",
        lambda func: (
            dataclasses.replace(roles_of(func), reads=()) if name_of(func) == op else roles_of(func)
        ),
    )


def lose_whole_op(patch, op):
    kind_of = handlers.kind_of
    patch.setattr(
        handlers, "kind_of", lambda func: Kind.SILENT if name_of(func) == op else kind_of(func)
    )


@pytest.mark.parametrize("fault", [lose_inputs, lose_whole_op])
def test_a_lost_edge_that_lowers_a_lineage_shows_as_a_gap(recorded, monkeypatch, fault):
    with recorded() as honest:
        train()
    assert honest.gaps == set()
    caught, silent = set(), set()
    for op in sorted({row["op"] for row in honest.rows("op like 'aten.%'")}):
        with monkeypatch.context() as patch:
            fault(patch, op)
            with recorded(allowed=["changed-without-op"]) as run:
                train()
        if run.lineages < honest.lineages:
            (caught if CHECKS & {code for code, _ in run.gaps} else silent).add(op)
    assert silent == set()
    assert {"aten.addcdiv_", "aten.native_layer_norm_backward"} <= caught


def test_the_hot_path_logs_the_same_rows_as_the_general_one(recorded, monkeypatch):
    def rows():
        with recorded(spot_check=0) as run:
            train()
            for norm in (torch.nn.BatchNorm1d(4), torch.nn.InstanceNorm1d(4, affine=True)):
                for training in (True, True, False):
                    norm.train(training)(torch.ones(2, 4, 3, requires_grad=True)).sum().backward()
        return [row | {"run": None, "time": None} for row in run.rows("op <> 'opledger.save'")]

    quick = rows()
    monkeypatch.setattr(handlers, "shortcut", lambda roles, run, target, general: general)
    assert rows() == quick


def test_a_kernel_that_fills_a_buffer_unseen_is_named_by_its_reader(recorded, monkeypatch):
    lose_whole_op(monkeypatch, "aten.mm")
    with recorded() as run:
        torch.save(
            torch.mm(torch.ones(8, 8), torch.ones(8, 8), out=torch.empty(8, 8)).relu(), "x.pt"
        )
    assert (run.lineages, run.gaps) == ([0], {("unwritten-read", "aten.relu")})


def test_no_op_in_training_writes_memory_that_its_row_does_not_name(monkeypatch, recorded):
    """Checksums before and after each op find the writes that schemas do not declare."""
    logged, undeclared = handlers.logged, set()

    def checked(roles, run, target):
        def run_and_compare(*args, **kwargs):
            values = roles.bind(args, kwargs)
            watched = [values[at] for at in roles.tensors if at not in roles.writes]
            watched = [
                t for t in watched if isinstance(t, torch.Tensor) and t.layout is torch.strided
            ]
            before = [bytes(t.untyped_storage().tolist()) for t in watched]
            result = run(*args, **kwargs)
            if before != [bytes(t.untyped_storage().tolist()) for t in watched]:
                undeclared.add(roles.op)
            return result

        return logged(roles, run_and_compare, target)

    monkeypatch.setattr(handlers, "logged", checked)
    with recorded():
        model = nn.Sequential(
            nn.Conv1d(2, 2, 3), nn.BatchNorm1d(2), nn.InstanceNorm1d(2, track_running_stats=True),
            nn.RReLU(), nn.Dropout(), nn.LSTM(2, 2),
        )  # fmt: skip
        model(torch.randn(2, 2, 4))[0].sum().backward()
    assert undeclared == set()
