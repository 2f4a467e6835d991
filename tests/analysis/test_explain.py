import random
from collections import Counter

import pytest
import torch
from blake3 import blake3

import opledger
from opledger.analysis.explain import LINEAGE, Part, explain
from opledger.audit import Pool, verify
from opledger.audit.parents import read_parents
from opledger.storage import layout
from opledger.storage.identity import trusted_keys
from opledger.storage.rows import File, Load, Phase
from tests import commands
from tests.simulator import Simulator, ancestors
from tests.summaries.test_lineage import random_run

pytestmark = pytest.mark.filterwarnings("ignore::opledger.LedgerWarning")


class Labelled(Simulator):
    """Gives each op a name, a module and a phase at random, and remembers them."""

    def __init__(self, ledger, devices, rng):
        super().__init__(ledger, devices)
        self.rng = rng

    def op(self, rank, inputs=(), flops=0, category="tensor_math", training=False, **row):
        labels = {
            "name": self.rng.choice("abc"),
            "module": self.rng.choice(["", "Net", "Net.head"]),
            "phase": self.rng.choice([Phase.FORWARD, Phase.OTHER]),
        } | row
        op = super().op(rank, inputs, flops, category, training, **labels)
        op.key = (self.run, labels["name"], labels["module"])
        return op


def totals(ops):
    sums = Counter()
    for op in ops:
        sums[op.key] += op.flops
    return +sums


def work(explanation, *parts):
    sums = Counter()
    for each in explanation.work:
        sums[each.run, each.op, each.module] += each.flops * (each.part in parts)
    return +sums


def nonzero(explanation):
    return {part: flops for part, flops in explanation.parts.items() if flops}


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 20))]
)
def test_each_part_equals_a_brute_force_search_by_op_and_module(tmp_path, seed):
    rng, earlier = random.Random(seed), []
    for devices in (rng.randint(1, 3), rng.randint(1, 3), 1 + seed % 2 * 2):
        sim = Labelled(tmp_path, devices, rng)
        random_run(sim, rng, earlier)
        earlier += sim.saves
    ledger = opledger.open(tmp_path, run=sim.run)
    claimed = set().union(*map(ancestors, sim.saves))
    for number in {1, rng.randint(1, len(sim.saves)), len(sim.saves)}:
        save, explanation = sim.saves[number - 1], ledger.explain(f"{sim.run}/{number}")
        behind = ancestors(save)
        ran = {op for ops in sim.ops for op in ops if op.time <= save.time}
        assert work(explanation, Part.THIS_RUN) == totals(behind & ran)
        assert work(explanation, Part.INHERITED) == totals(behind - ran)
        assert work(explanation, Part.OTHER_CHECKPOINTS) == totals(ran & claimed - behind)
        lost = {op for op in ran - claimed if op.training}
        assert work(explanation, Part.UNCLAIMED, Part.OTHER_TRAINING) == totals(lost)
        assert work(explanation, Part.EVALUATION) == totals(ran - claimed - lost)
        if devices == 1:
            math = (op for op in lost if op.category == "tensor_math")
            assert work(explanation, Part.UNCLAIMED) == totals(math)

        listed, parts = ledger.checkpoints[number - 1], explanation.parts
        assert sum(parts[part] for part in LINEAGE) == listed.flops
        assert parts[Part.UNCLAIMED] == listed.flops_unclaimed
        assert sum(parts.values()) == listed.flops_ceiling


def fine_tuned(ledger, child_ledger=None):
    base = Simulator(ledger, 1)
    base.op(0, flops=9, name="probe")
    saved = base.save([base.op(0, flops=5000, name="mm", module="Net.a.0")], "base.pt")
    base.audit()
    base.op(0, flops=777)
    base.close()
    parents = read_parents([ledger], trusted_keys()) if child_ledger else ()
    sim = Simulator(child_ledger or ledger, 1, parents=parents)
    weights = sim.load(0, saved)
    for at in range(8):
        weights = sim.op(0, [weights], 100 + at, name=f"op{at}", module=f"Net.a.{at}")
    sim.op(0, [weights], 40, training=True, name="rolled_back")
    sim.op(0, [weights], 3, "elementwise", phase=Phase.OPTIMIZER)
    sim.op(0, [weights], 600, name="evaluated", phase=Phase.FORWARD)
    sim.save([weights], "tuned.pt")
    sim.close()
    return base, sim


TUNED = {
    "this_run": 828,
    "inherited": 5000,
    "unclaimed": 40,
    "other_training": 3,
    "evaluation": 600,
    "earlier_runs": 9,
}


def test_the_command_gives_the_figures_of_lineage_and_their_parts(folder):
    fine_tuned("ledger")
    shown = commands.opledger("explain", "tuned.pt", "--json").json
    assert {part: flops for part, flops in shown.pop("parts").items() if flops} == TUNED
    assert sum(each["flops"] for each in shown.pop("work")) == shown["flops_ceiling"]
    assert shown == commands.opledger("lineage", "tuned.pt", "--json").json[0]

    result = commands.opledger("explain", "ledger", "tuned.pt", "--top", 2, "--depth", 2)
    lines = [" ".join(line.split()) for line in result.out.splitlines()]
    assert {"Unclaimed training 40 0.6%", "Evaluation 600 9.3%", "Ceiling 6,480"} <= set(lines)
    assert {"op7 107 12.9%", "(6 others) 615 74.3%", "Net.a 828 100.0%"} <= set(lines)
    assert (result.status, "Not verified" in result.err) == (0, True)
    assert "Name a checkpoint" in commands.opledger("explain", "ledger").err


def test_a_parent_in_another_ledger_is_split_only_if_that_ledger_is_given(folder):
    base, _ = fine_tuned("bases", "ledger")
    ledger = opledger.open()
    alone, together = ledger.explain("tuned.pt"), ledger.explain("tuned.pt", opledger.open("bases"))
    assert nonzero(alone) == nonzero(together) == TUNED
    assert work(alone, Part.INHERITED) == {(base.run, None, None): 5000}
    assert work(together, Part.INHERITED) == {(base.run, "mm", "Net.a.0"): 5000}
    assert (
        ledger.explain(ledger.checkpoints[-1]) == ledger.explain(len(ledger.checkpoints)) == alone
    )
    said = commands.opledger("explain", "tuned.pt")
    stated = TUNED["inherited"] + TUNED["earlier_runs"]
    assert "--parents" in said.out
    assert f"{stated:,} FLOPs are only stated" in said.err

    last = len(base.history().verdicts)
    (folder / "bases" / layout.verdict(base.run, last)).unlink()
    said = commands.opledger("explain", "tuned.pt", "--parents", "bases")
    assert "--parents" not in said.out
    assert "only stated" not in said.err
    assert f"findings (incomplete) in run {base.run}" in said.err


def test_declared_figures_are_parts_of_their_own(folder):
    sim, loads = Simulator("ledger", 1), []
    for name in ("base.bin", "judge.bin"):
        (folder / name).write_text(name)
        file = File(blake3(name.encode()).hexdigest(), len(name))
        loads.append(sim.event(0, Load(name, file)))
    sim.save([sim.op(0, loads[:1], 7)])
    sim.close()
    opledger.declare_flops("base.bin", "1e25")
    opledger.declare_flops("judge.bin", 500)
    explanation = opledger.open(run=sim.run).explain("model.pt")
    assert nonzero(explanation) == {"this_run": 7, "declared": 10**25, "declared_loaded": 500}
    assert nonzero(opledger.open().explain("base.bin")) == {"declared": 10**25}


def test_in_a_run_without_a_closing_audit_later_checkpoints_have_excused_nothing(tmp_path):
    sim = Simulator(tmp_path, 1)
    one, other = (sim.op(0, flops=flops, training=True) for flops in (100, 30))
    sim.save([one], "one.pt"), sim.save([other], "other.pt")
    sim.audit()
    assert nonzero(opledger.open(tmp_path).explain("one.pt")) == {"this_run": 100, "unclaimed": 30}
    sim.close()
    parts = nonzero(opledger.open(tmp_path).explain("one.pt"))
    assert parts == {"this_run": 100, "other_checkpoints": 30}


def test_a_rank_that_is_a_step_ahead_has_other_training_and_nothing_unclaimed(tmp_path):
    sim = Simulator(tmp_path, 2)
    weights = sim.train(2)
    sim.op(1, [weights[1]], 1000, training=True)
    sim.save([weights[0]])
    sim.close()
    parts = nonzero(opledger.open(tmp_path).explain("model.pt"))
    assert parts == {"this_run": 4030, "other_training": 1010}


def test_nothing_is_explained_from_an_altered_parent(folder):
    base, _ = fine_tuned("ledger")
    (folder / "ledger" / layout.segment(base.run, 0, 0)).write_bytes(b"")
    result = commands.opledger("explain", "tuned.pt", "--json")
    assert (result.status, result.out) == (1, "")
    assert "altered-segment" in result.err


@pytest.mark.slow
def test_other_processes_give_the_same_parts(tmp_path, monkeypatch):
    sim = Labelled(tmp_path, 3, rng := random.Random(1))
    random_run(sim, rng)
    ledger = opledger.open(tmp_path)
    monkeypatch.setitem(verify.__globals__, "WORTH_A_PROCESS", 0)
    last = ledger.checkpoints[-1]
    assert explain([ledger.history], last, Pool(2)) == ledger.explain(last.checkpoint)


def test_a_real_run_sets_unclaimed_training_apart_from_evaluation(folder):
    with opledger.record():
        model, points = torch.nn.Sequential(torch.nn.Linear(8, 4, bias=False)), torch.randn(16, 8)
        model(points).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model(points[:2])
        with torch.no_grad():
            model(points[:3])
        torch.save(model.state_dict(), "model.pt")
    explanation, row = opledger.open().explain("model.pt"), 2 * 8 * 4
    assert explanation.by(Part.UNCLAIMED, "module") == [("Sequential.0", 2 * row)]
    assert explanation.by(Part.EVALUATION, "op") == [("aten.mm", 3 * row)]
    assert dict(explanation.by(Part.THIS_RUN, "op"))["aten.mm"] == 2 * 16 * row
