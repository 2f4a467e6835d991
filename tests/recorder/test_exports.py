import io

import pytest
import torch
from torch import nn

from tests.commands import opledger

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

X = torch.ones(4, 8)
STEP = 2 * (2 * 4 * 8 * 8)
"""The product, and the gradient of its weight."""

SAVES = {
    "script": lambda model, to: torch.jit.save(torch.jit.script(model), to),
    "trace": lambda model, to: torch.jit.save(torch.jit.trace(model, X), f=to),
    "export": lambda model, to: torch.export.save(torch.export.export(model, (X,)), f=to),
}


def trained():
    model = nn.Linear(8, 8, bias=False)
    model(X).square().sum().backward()
    torch.optim.SGD(model.parameters()).step()
    return model


@pytest.mark.parametrize("way", SAVES)
def test_a_program_with_its_weights_is_a_checkpoint(recorded, folder, way):
    with recorded() as run:
        SAVES[way](trained(), folder / "model.pt2")
    assert run.lineages == [STEP]
    (found,) = opledger("lineage", "model.pt2", "--json").json
    assert (found["path"], found["at_least"]) == (str(folder / "model.pt2"), False)


@pytest.mark.parametrize("way", SAVES)
def test_so_is_one_that_goes_to_a_buffer(recorded, way):
    with recorded() as run:
        SAVES[way](trained(), io.BytesIO())
    assert run.lineages == [STEP]


@pytest.mark.parametrize("way", SAVES)
@pytest.mark.parametrize("buffered", [True, False])
def test_a_program_is_known_by_its_bytes_however_they_reach_a_file(recorded, folder, way, buffered):
    with recorded(), open("model.pt2", "wb") as file:
        SAVES[way](trained(), buffer := io.BytesIO() if buffered else file)
        file.write(buffer.getvalue() if buffered else b"")
    (found,) = opledger("lineage", "model.pt2", "--json").json
    assert found["flops_by_category"]["tensor_math"] == STEP


class Wrapper(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.bias = weight, nn.Parameter(torch.zeros(8))

    def forward(self, x):
        return x @ self.weight + self.bias


WRAPPED = {
    "attribute": lambda weight: torch.jit.script(Wrapper(weight)),
    "constant": lambda weight: torch.jit.trace(Wrapper(weight), X),
    "partly frozen": lambda weight: torch.jit.freeze(
        torch.jit.script(Wrapper(nn.Parameter(weight)).eval()), ["bias"]
    ),
}


@pytest.mark.parametrize("way", WRAPPED)
def test_weights_that_are_no_parameters_count_too(recorded, way):
    with recorded() as run:
        WRAPPED[way](trained().weight.detach()).save("model.pt")
    assert run.lineages == [STEP]
    with recorded() as run:
        torch.save(torch.jit.load("model.pt")(X.clone()), "output.pt")
    assert run.lineages == [STEP + STEP // 2]


def test_a_frozen_modules_lineage_is_a_lower_bound(recorded):
    with recorded() as run:
        torch.jit.freeze(torch.jit.script(trained().eval())).save("model.pt")
    (saved,) = run.session.checkpoints
    assert saved.at_least
    assert saved.ceiling >= STEP


@pytest.mark.parametrize(("way", "package"), [("script", torch.jit), ("export", torch.export)])
def test_a_loaded_program_is_a_parent(recorded, way, package):
    with recorded():
        SAVES[way](trained(), "model.pt2")
    with recorded() as run, open("model.pt2", "rb") as file:
        for source in ("model.pt2", file):
            torch.save(list(package.load(source).parameters()), io.BytesIO())
    assert (run.lineages, run.gaps) == ([STEP, STEP], set())


@pytest.mark.parametrize(("way", "package"), [("script", torch.jit), ("export", torch.export)])
def test_a_downloaded_program_gives_a_lower_bound(recorded, way, package):
    SAVES[way](trained(), "model.pt2")
    with recorded() as run:
        torch.save(list(package.load("model.pt2").parameters()), "again.pt")
    assert [saved.at_least for saved in run.session.checkpoints] == [True]
