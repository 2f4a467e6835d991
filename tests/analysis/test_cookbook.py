"""Every block of docs/cookbook.md, on a run whose answers follow from how it is made."""

import contextlib
import re
from pathlib import Path

import pytest

from opledger.storage.rows import Phase
from tests.commands import sql
from tests.simulator import Simulator

SETUP, *RECIPES = Path(__file__).parents[2].joinpath("docs/cookbook.md").read_text().split("\n## ")
STEPS, MM, HEAD = 6, (1 << 61) + 1, 1000
LAYERS = ("Net.blocks.0.mlp", "Net.blocks.1.mlp")
STEP = 2 * 3 * MM + 2 * HEAD + 10
"""On one rank."""


def block(text, language):
    (code,) = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    return code


def step(sim, rank, weights):
    """Nine ops."""
    half, tensor = {"training": True, "dtype": "bfloat16"}, weights
    for module in LAYERS:
        row = {"name": "addmm", "module": module, "phase": Phase.FORWARD, "shape": (8,)}
        tensor = sim.op(rank, [tensor, weights], MM, **half, **row)
    for phase in (Phase.FORWARD, Phase.BACKWARD):
        tensor = sim.op(rank, [tensor], HEAD, name="bmm", module="Net.head", phase=phase)
    for module in LAYERS * 2:
        tensor = sim.op(rank, [tensor], MM, name="mm", module=module, phase=Phase.BACKWARD, **half)
    return sim.op(rank, [tensor], category="opaque", name="custom.clip")


@pytest.fixture(scope="module")
def kitchen(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("cookbook")):
        sim = Simulator("ledger", 2)
        weights = {rank: sim.op(rank, name="init") for rank in sim.ranks}
        for number in range(1, STEPS + 1):
            order = (0, 1) if number == 1 else (1, 0)
            reduced = sim.collective("all_reduce", {r: [step(sim, r, weights[r])] for r in order})
            for rank in sim.ranks:
                inputs = [weights[rank], reduced[rank]]
                weights[rank] = sim.op(rank, inputs, 10, "elementwise", name="add_")
            if number % 2 == 0:
                sim.save([weights[0]], f"step-{number}.pt")
        sim.close()
        names = {}
        exec(block(SETUP, "python"), names)
        yield sim.run, names


def answers(run):
    both = 2 * STEPS
    return {
        "Where did the FLOPs go?": [
            ("mm", both * 4 * MM),
            ("addmm", both * 2 * MM),
            ("bmm", both * 2 * HEAD),
        ],
        "What does each module cost, forward and backward?": [
            ("Net.blocks.*.mlp", both * 2 * MM, both * 4 * MM),
            ("Net.head", both * HEAD, both * HEAD),
        ],
        "How much tensor math ran in each precision?": [
            ("bfloat16", both * 6 * MM),
            ("float32", both * 2 * HEAD),
        ],
        "Which shapes are worth tuning?": [
            ("mm", '["bfloat16[4]"]', both * 4, both * 4 * MM),
            ("addmm", '["bfloat16[8]"]', both * 2, both * 2 * MM),
        ],
        "Which rank is slow?": [(0, STEPS - 1)],
        "What does each rank communicate?": [
            (rank, "all_reduce", "float32", STEPS, 4 * STEPS) for rank in (0, 1)
        ],
        "What did each rank do last?": [
            (run, 0, "add_", 11 * STEPS + 2),
            (run, 1, "add_", 11 * STEPS),
        ],
        "Which ops wrote the inputs of an op?": [(11, "add_")],
        "What was counted as nothing, for want of a formula?": [("custom.clip", both)],
        "Which checkpoint was the first past 10^20 FLOPs?": [("step-4.pt", 8 * STEP)],
        "How much did each checkpoint add to the one before?": [
            ("step-2.pt", 4 * STEP - 10),
            ("step-4.pt", 4 * STEP),
            ("step-6.pt", 4 * STEP),
        ],
        "Can I read the ops with no opledger code?": [(0, STEPS * STEP), (1, STEPS * STEP)],
    }


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.partition("\n")[0])
def test_a_recipe_gives_the_known_answer_in_sql_and_in_polars(kitchen, recipe):
    run, names = kitchen
    rows = sql("ledger", block(recipe, "sql"))
    assert [tuple(row.values()) for row in rows] == answers(run)[recipe.partition("\n")[0]]
    assert eval(block(recipe, "python"), names).collect().to_dicts() == rows
