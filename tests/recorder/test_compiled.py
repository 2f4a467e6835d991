"""torch.compile stays on, and what it compiled is recorded."""

import io
import os
import subprocess
import sys

import pytest
import torch
from functorch.compile import aot_module, nop
from torch import nn
from torch._dynamo import convert_frame
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import flex_attention

import opledger
from opledger.recorder.pytorch.compiled import Regions
from tests.commands import script

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def step_flops(batch):
    return 2 * batch * (2 * 8 * 16 + 3 * 16 * 4)


def train(batches, **options):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 4))
    compiled = torch.compile(model, fullgraph=True, **options)
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in batches:
        compiled.train()(torch.randn(batch, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            compiled.eval()(torch.randn(batch, 8))
    return model


def test_compiled_training_with_dynamic_shapes_is_counted_cold_and_warm(recorded):
    batches = [6, 10, 6, 3]
    for _ in ("cold or warm", "warm"):
        torch.compiler.reset()
        with recorded() as run:
            model = train(batches, dynamic=True)
            torch.save(model[1].running_mean, "mean.pt")
            torch.save(model.state_dict(), "model.pt")
        assert run.lineages[1] == sum(map(step_flops, batches))
        # The last batch's first layer, and not the step before it for the last layer's weights.
        earlier = sum(map(step_flops, batches[:-1])) - 2 * batches[-2] * 16 * 4
        assert run.lineages[0] == earlier + 2 * batches[-1] * 8 * 16
        assert run.gaps == set()
        rows = run.rows("category = 'tensor_math'")
        assert [(r["phase"], r["training"]) for r in rows[:7]] == (
            [("forward", True)] * 2 + [("backward", True)] * 3 + [("forward", False)] * 2
        )
        assert not run.rows("op in ('aten.gelu', 'aten.native_batch_norm')")  # They were fused.
    assert counters["inductor"]["fxgraph_cache_hit"] >= 3
    torch.compiler.reset()
    torch.testing.assert_close(
        model.state_dict(), train(batches, dynamic=True).state_dict(), rtol=0, atol=0
    )


def test_weights_that_inductor_lays_out_anew_keep_their_history(recorded):
    with recorded() as run:
        second = nn.Conv2d(32, 32, 3, bias=False)
        with torch.no_grad():
            second.weight.copy_((torch.randn(96, 4) @ torch.randn(4, 96)).view(32, 32, 3, 3))
        model = nn.Sequential(nn.Conv2d(3, 32, 3, bias=False), second)
        torch.compile(model)(torch.randn(1, 3, 5, 5)).sum().backward()
        torch.save(model[0].weight.grad, "grad.pt")
    # The product behind the second layer's weights, its two gradients, and all of the first layer.
    assert run.lineages == [2 * 96 * 4 * 96 + 2 * (2 * 32 * 32 * 9) + 2 * (2 * 9 * 32 * 27)]


def test_a_function_is_compiled_before_during_and_after_recording(recorded):
    @torch.compile
    def product(a):
        return (a @ a).sin() * (1 if torch.compiler.is_compiling() else 0)

    x = torch.randn(8, 8)
    before = product(x)
    with recorded() as run:
        during = product(x)
    assert run.tensor_math == 1024
    assert before.any()
    assert torch.equal(during, before)
    assert torch.equal(product(x), before)


def test_a_compiled_optimizer_keeps_each_parameters_own_lineage(recorded):
    with recorded() as run:
        a, b = nn.Linear(8, 2, bias=False), nn.Linear(8, 32, bias=False)
        optimizer = torch.optim.AdamW([a.weight, b.weight], foreach=True)
        step = torch.compile(optimizer.step)
        for _ in range(3):
            for model in (a, b):
                model(torch.randn(4, 8)).square().sum().backward()
            step()
            optimizer.zero_grad()
        torch.save(a.weight, "a.pt")
        torch.save(b.weight, "b.pt")
    assert run.lineages == [3 * 2 * (2 * 4 * 8 * width) for width in (2, 32)]
    assert run.gaps == set()
    assert {row["phase"] for row in run.rows("op like '%sqrt'")} == {"optimizer"}


def test_ops_between_graph_breaks_are_recorded_and_the_recorder_is_not_compiled(recorded):
    @torch.compile(backend="aot_eager")
    def work(a):
        b = a @ a
        torch._dynamo.graph_break()
        torch.save(b, "x.pt")
        return b @ b, b.tolist(), b.numpy()

    with recorded() as run:
        work(torch.randn(8, 8))
    assert (run.tensor_math, run.lineages) == (2048, [1024])


def test_a_region_whose_shapes_depend_on_values_runs_keeps_its_dataflow_and_is_a_gap(recorded):
    @torch.compile(fullgraph=True)
    def positive(a, total):
        total.add_(a.sum())
        return a[a > 0].exp()

    with recorded() as run, torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        x, total = torch.randn(8, 8) @ torch.randn(8, 8), torch.zeros(())
        torch.save(result := positive(x, total), "result.pt")
        torch.save(total, "total.pt")
    assert len(result) == (x > 0).sum()
    assert (run.lineages, run.gaps) == ([1024, 1024], {("opaque-op", "inductor.region")})


def test_cond_gives_the_result_and_the_flops_of_the_branch_taken(recorded):
    with recorded() as run:
        x = torch.randn(8, 8)
        result = torch.cond(torch.tensor(False), lambda a: a @ a @ a, lambda a: a @ a.t(), (x,))
        torch.save(result, "x.pt")
    assert torch.equal(result, x @ x.t())
    assert (run.tensor_math, run.lineages, run.gaps) == (1024, [1024], set())


def test_training_through_cond_and_a_loop_keeps_its_lineage(recorded):
    with recorded() as run:
        weight = torch.randn(8, 8, requires_grad=True)
        x = torch.randn(8, 8)
        torch.cond(
            x.sum() < 1e9, lambda a, w: a @ w, lambda a, w: a + w, (x, weight)
        ).sum().backward()
        torch.save(weight.grad, "grad.pt")
        _, power = torch.while_loop(
            lambda n, a: n < 3, lambda n, a: (n + 1, a @ a), (torch.tensor(0), x)
        )
        torch.save(power, "power.pt")
    assert run.lineages == [1024, 3 * 1024]


@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile], ids=["eager", "compiled"])
def test_flex_attention_is_counted(recorded, wrap):
    if wrap is torch.compile and not torch.cpu._is_avx2_supported():
        pytest.skip("Inductor's flex_attention needs AVX2")
    with recorded() as run:
        q = torch.randn(1, 2, 128, 16)
        torch.save(wrap(flex_attention)(q, q * 2, q * 3), "x.pt")
    assert (run.tensor_math, run.lineages) == (2_097_152, [2_097_152])


def test_what_was_compiled_before_the_first_recording_is_compiled_again(folder):
    text = """
        import opledger, torch

        def train():
            update = torch.compile(lambda w, g: w.sub_(0.1 * g))
            w, x = torch.randn(8, 8), torch.randn(8, 8)
            for _ in range(3):
                update(w, x @ w)
            torch.save(w, "w.pt")

        train()
        with opledger.record() as run:
            train()
        assert run.checkpoints[0].lineage.tensor_math == 3 * 1024
        assert [gap.code for gap in run.gaps] == ["unsampled"]
    """
    subprocess.run([sys.executable, script(folder, text)], check=True)


@pytest.mark.parametrize("earlier", [False, True])
def test_a_region_that_inductor_did_not_wrap_is_a_gap(recorded, earlier):
    work = torch.compile(lambda a: a.sin(), options={"wrap_inductor_compiled_regions": False})
    if earlier:
        with recorded():
            work(torch.ones(4))
    with recorded() as run:
        work(torch.ones(4))
    assert [code for code, _ in run.gaps] == ["unrecorded"]


def test_an_integer_makes_a_new_tape_only_if_it_is_a_size_or_an_index(recorded, monkeypatch):
    rehearse, tapes = Regions._rehearse, []
    monkeypatch.setattr(Regions, "_rehearse", lambda *call: tapes.append(1) or rehearse(*call))
    work = torch.compile(lambda a, step, rows: (a[:rows] @ a) * (step + 1), dynamic=True)
    with recorded() as run:
        for step, rows in [(10, 3), (11, 3), (12, 3), (13, 5)]:
            work(torch.randn(8, 8), step, rows)
    assert (len(tapes), run.tensor_math) == (2, 2 * (3 * 3 + 5) * 8 * 8)


def test_tracing_with_functional_tensors_runs_and_counts_nothing(recorded):
    with recorded() as run:
        model, x = nn.Linear(8, 8), torch.randn(8, 8)
        torch.export.export(model, (x,)).run_decompositions().module()(x)
        aot_module(model, nop)(x).sum().backward()
    assert run.tensor_math == 3 * 1024


def test_dynamo_compiles_no_frame_of_the_recorder(recorded):
    @torch.compile(backend="eager")
    def work(a):
        torch.save(b := a @ a, io.BytesIO())
        torch.save(b, "new.pt")
        os.replace("new.pt", "x.pt")
        with open("x.pt", "rb") as file:
            return torch.load(file).tolist()

    with recorded() as run:
        work(torch.randn(16, 16))
    seen = [code() for code in convert_frame.input_codes.seen if code()]
    assert __file__ in {code.co_filename for code in seen}
    assert not [c for c in seen if c.co_filename.startswith(os.path.dirname(opledger.__file__))]
    assert run.lineages == [8192, 8192]
