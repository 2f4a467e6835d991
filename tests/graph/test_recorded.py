"""The executor and its graphs under a real recorder, a declaration and a policy."""

import dataclasses
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import opledger as api
from opledger.errors import UsageError
from opledger.graph.builder import Builder
from opledger.graph.executor import Executor
from opledger.graph.files import save
from opledger.graph.importers.pytorch import from_training_step
from opledger.graph.profile import profile
from opledger.storage import segment
from tests.commands import opledger
from tests.graph.networks import Onnx
from tests.graph.scripts import mlp, routed, train, transformer


def network(width=16):
    b = Builder()
    x = b.input("x", (4, 8))
    hidden = b.gelu(
        x @ b.weight("w", np.ones((8, width), "f")) + b.weight("b", np.ones(width, "f"))
    )
    return b.model(hidden @ b.weight("v", np.ones((width, 8), "f")))


def iterate(model, times=3, **options):
    run, x = Executor(*model, **options), np.ones((4, 8), "f")
    for _ in range(times):
        (x,) = run(x=x)
    np.save("x.npy", x)
    api.checkpoint("x.npy", x)


@pytest.mark.parametrize("fuse", [True, False])
def test_the_executor_records_the_same_flops_fused_or_not(folder, fuse):
    with api.record() as run:
        iterate(network(), fuse=fuse)
    assert run.checkpoints[0].flops == 3 * profile(network().graph).flops == 3 * (2 * 1024 + 2 * 64)


def test_a_plain_graph_declares_a_run_of_the_executor(folder):
    save(network().graph, "net.graph")
    for width, codes in ((16, []), (32, ["undeclared-op"])):
        with api.record(declaration="net.graph") as run:
            for _ in range(3):
                Executor(*network(width))(x=np.ones((4, 8), "f"))
        assert [finding.code for finding in run.findings] == codes


@pytest.fixture
def training(folder):
    with torch.device("meta"):
        model, batch = torch.nn.Linear(8, 8), torch.empty(4, 8)
    save(from_training_step(model, lambda m, x: m(x).sum(), torch.optim.AdamW, batch), "step.graph")
    return "step.graph"


def test_a_graph_that_no_run_could_match_is_refused_before_anything_runs(training):
    with pytest.raises(UsageError, match="opledger declare"), api.record(declaration=training):
        pass


def test_an_exported_program_is_refused_as_a_declaration(folder):
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(4),)), "relu.pt2")
    with (
        pytest.raises(UsageError, match="other ops than it exports"),
        api.record(declaration="relu.pt2"),
    ):
        pass


def test_a_declared_graph_with_a_symbolic_size_says_where_to_give_it(folder):
    pytest.importorskip("onnx")
    m = Onnx(x=("batch", 3))
    m.save(Path("m.onnx"), m("Relu", "x"))
    with (
        pytest.raises(UsageError, match=r"opledger graph m\.onnx -o"),
        api.record(declaration="m.onnx"),
    ):
        pass


def classify(model, x):
    return torch.nn.functional.cross_entropy(model(x), x[:, :3].argmax(1))


def planned(model=mlp, optimizer=torch.optim.AdamW):
    with torch.device("meta"):
        network, batch = model(), torch.empty(5, 8)
    return api.declare_training_step(network, classify, optimizer, batch)


PLANS = {
    "adamw": {},
    "foreach": {"optimizer": partial(torch.optim.AdamW, foreach=True)},
    "momentum": {"optimizer": partial(torch.optim.SGD, momentum=0.9)},
    "transformer": {"model": transformer},
}


@pytest.mark.parametrize("name", PLANS)
def test_an_honest_run_follows_a_declaration_made_without_computing(folder, name):
    save(planned(**PLANS[name]), "step.graph")
    with api.record(declaration="step.graph") as run:
        train(7, **PLANS[name])
    assert run.findings == []


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"model": partial(mlp, 3)}, "undeclared-op"),
        ({"batch": lambda step: 6}, "undeclared-op"),
        ({"models": 2}, "undeclared-dataflow"),
    ],
)
def test_a_departure_from_a_declaration_made_without_computing_is_caught(folder, changes, code):
    with api.record(declaration=replace(planned(), outside=1000)) as run:
        train(4, **changes)
    assert [finding.code for finding in run.findings] == [code]


def test_a_rehearsal_may_be_longer_than_a_segment(monkeypatch):
    whole = planned()
    monkeypatch.setattr(segment, "LIMITS", dataclasses.replace(segment.LIMITS, rows=40))
    assert len(whole.graph.nodes) > 40
    assert planned() == whole


def test_declaring_a_step_allocates_nothing_and_leaves_the_model_alone():
    with torch.device("meta"):
        huge, x = torch.nn.Linear(1 << 20, 1 << 20, bias=False), torch.empty(4, 1 << 20)
    declaration = api.declare_training_step(huge, lambda m, x: m(x).sum(), torch.optim.AdamW, x)
    assert profile(declaration.graph).flops_by_category["tensor_math"] == 2 * 2 * 4 << 40

    model = transformer()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    api.declare_training_step(model, classify, torch.optim.AdamW, torch.randn(5, 8))
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_step_that_depends_on_values_needs_a_rehearsal():
    with pytest.raises(UsageError, match="opledger declare"):
        planned(routed)


RULINGS = {
    "max_run_flops = 1e6": [],
    "max_run_flops = 1000": ["policy-run-flops"],
    "inference_only = true": ["policy-training"],
    'allowed_dtypes = ["bfloat16"]': ["policy-dtype"],
    'allowed_ops = ["*"]': [],
}


@pytest.mark.parametrize("text", RULINGS)
def test_a_policy_approves_or_refuses_a_graph_without_running_it(training, text):
    Path("policy.toml").write_text(text)
    result = opledger("graph", training, "--policy", "policy.toml", "--json")
    assert [finding["code"] for finding in result.json["findings"]] == RULINGS[text]
    assert (result.status, result.json["ok"]) == (bool(RULINGS[text]), not RULINGS[text])


def test_a_declaration_that_breaks_the_policy_is_refused_before_anything_runs(folder):
    save(network().graph, "net.graph")
    Path("policy.toml").write_text('allowed_ops = ["matmul", "add"]')
    with (
        pytest.raises(UsageError, match="gelu"),
        api.record(declaration="net.graph", policy="policy.toml"),
    ):
        pass
