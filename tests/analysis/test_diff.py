import random

import pytest
import torch
from torch import nn

import opledger
from opledger.storage import layout
from opledger.storage.records import Purpose
from opledger.storage.rows import Call, Note, Phase
from tests import commands
from tests.simulator import Simulator, small_run

pytestmark = pytest.mark.filterwarnings("ignore::opledger.LedgerWarning")

CHANGES = {
    "op": {"name": "other"},
    "results": {"shape": (5,)},
    "flops": {"flops": 1 << 62},
    "module": {"module": "Other"},
    "phase": {"phase": Phase.OPTIMIZER},
    "training": {"training": True},
    "inputs": {"back": [2, 1]},
}


def perform(ledger, program, rng):
    """With the recorder's own rows and the ends of segments in random places."""
    sim, made = Simulator(ledger, 1), []
    for row in map(dict, program):
        while rng.random() < 0.2:
            sim.op(0, made[-1:], category="movement", name="opledger.note", detail=Note("x"))
        if rng.random() < 0.08:
            sim.seal()
        made.append(sim.op(0, [made[-back] for back in row.pop("back")], **row))
    sim.close()
    return sim.run, made


@pytest.mark.parametrize("change", [*CHANGES, "end", None])
def test_the_first_difference_is_found_wherever_own_rows_and_segments_fall(tmp_path, change):
    rng = random.Random(str(change))
    program = [
        {
            "name": rng.choice("abc"),
            "flops": rng.randrange(3),
            "back": rng.sample(range(1, at + 1), min(at, rng.randrange(4))),
        }
        for at in range(80)
    ]
    at = rng.randrange(20, 70)
    program[at]["back"] = [1, 2]
    changed = {"end": program[:at], None: program}.get(change) or [
        *program[:at],
        program[at] | CHANGES[change],
        *program[at + 1 : -1],
    ]
    (a, left), (b, right) = perform(tmp_path, program, rng), perform(tmp_path, changed, rng)
    diff = opledger.open(tmp_path).diff()
    assert (diff.a.run, diff.b.run, diff.a.ops, diff.b.ops) == (a, b, 80, len(changed))
    assert diff.b.flops == sum(row["flops"] for row in changed)
    assert diff.same == (change is None)
    if change is None:
        assert diff.partings == diff.changes == []
        return
    (parting,) = diff.partings
    assert (parting.shared, parting.before.seq) == (at, left[at - 1].seq)
    assert (parting.a.seq, parting.a.inputs) == (left[at].seq, (1, 2))
    if change == "end":
        assert (parting.differs, parting.b) == ((), None)
    else:
        assert (parting.differs, parting.b.seq) == ((change,), right[at].seq)


class Block(nn.Module):
    def __init__(self, residual):
        super().__init__()
        self.first, self.second, self.residual = nn.Linear(8, 8), nn.Linear(8, 8), residual

    def forward(self, x):
        hidden = self.first(x)
        return self.second(hidden) + (hidden if self.residual else x)


def test_real_runs_are_the_same_under_random_spot_checks_and_part_at_a_rewired_residual(folder):
    for residual in (True, True, False):
        with opledger.record(spot_check=0.3):
            model = Block(residual)
            for _ in range(10):
                model(torch.randn(4, 8)).sum().backward()
        if residual and len(opledger.open().runs) == 2:
            assert commands.sql("ledger", "from spot_checks where ok")
            assert "The same." in commands.opledger("diff").out
    (parting,) = opledger.open().diff().partings
    assert (parting.a.op, parting.a.module, parting.differs) == ("aten.add", "Block", ("inputs",))
    assert "* inputs   from 1, 3 ops back" in commands.opledger("diff").out


def test_ranks_do_not_part_over_their_parts_in_a_call_but_do_over_its_size(folder):
    sim = Simulator("ledger", 2)
    for rank in sim.ranks:
        call = Call("0@0,1", "broadcast", "float32", 4, 0, gives=not rank, takes=bool(rank))
        given = [sim.op(rank)][rank:]
        sim.op(rank, given, category="communication", detail=call, shape=(rank,))
        sim.call(rank, Call("0@0,1", "all_reduce", "float32", 4 + rank))
    sim.close()
    (parting,) = commands.opledger("diff", 0, 1, "--json").json["partings"]
    assert (parting["devices"], parting["shared"], parting["differs"]) == ([0, 1], 2, ["call"])
    assert parting["b"]["call"] == "all_reduce of 5 float32"


def test_runs_are_compared_rank_by_rank_and_the_earliest_parting_comes_first(folder):
    for ledger, odd in (("old", {}), ("new", {0: 4, 2: 1, 3: 1})):
        sim = Simulator(ledger, 4 + bool(odd))
        for rank in sim.ranks:
            for at in range(5):
                sim.op(rank, flops=10, name="odd" if odd.get(rank) == at else "even")
        sim.close()
    diff = commands.opledger("diff", "old", "new", "--json").json
    assert [(p["devices"][0], p["shared"]) for p in diff["partings"]] == [(2, 1), (3, 1), (0, 4)]
    assert diff["changes"] == [
        {"op": "odd", "counts": [0, 3], "flops": [0, 30]},
        {"op": "even", "counts": [20, 22], "flops": [200, 220]},
    ]
    shown = commands.opledger("diff", "old", "new").out
    for line in ("Only B has rank 4.", "after 1 op on ranks 2,3:", "On rank 0 they part later"):
        assert line in shown
    named = commands.opledger("diff", "new", f"{sim.run}:1", f"{sim.run[:-3]}:4", "--json")
    assert named.json["same"]


def test_runs_that_differ_only_in_their_number_of_ranks_are_not_the_same(tmp_path):
    for devices in (1, 2):
        Simulator(tmp_path, devices).close()
    diff = opledger.open(tmp_path).diff()
    assert (diff.same, diff.partings) == (False, [])


def test_statements_are_not_among_the_latest_runs(folder):
    runs = [small_run("ledger").run for _ in range(2)]
    Simulator("ledger", 1, purpose=Purpose.DECLARED_FLOPS).close()
    diff = opledger.open().diff()
    assert [diff.a.run, diff.b.run, diff.same] == [*runs, True]


def test_bad_sides_are_refused_with_the_cause(folder):
    run = small_run("ledger").run
    for args, cause in [
        ([], "has 1 run of a script. To compare two of its devices"),
        ([0], "two runs or two devices"),
        ([0, 2], "has no device 2"),
        ([run, 0], "cannot be compared with a device"),
        ([run, "1999-"], "1999- names 0 runs"),
        ([f"{run}:x", 0], "has no device x"),
        (["nowhere", 0, 1], "nowhere does not exist"),
    ]:
        result = commands.opledger("diff", *args)
        assert (result.status, result.out) == (2, "")
        assert cause in result.err


def test_a_log_with_a_hole_is_not_compared(folder):
    (folder / "ledger" / layout.segment(small_run("ledger").run, 1, 1)).unlink()
    result = commands.opledger("diff", 0, 1, "--json")
    assert (result.status, result.out) == (1, "")
    with pytest.raises(opledger.LedgerError, match="is missing"):
        opledger.open(partial=True).diff(0, 1)


def test_a_date_is_the_start_of_a_runs_id_and_no_device(tmp_path):
    run = small_run(tmp_path).run
    diff = opledger.open(tmp_path).diff(run[:8], run[:8])
    assert (diff.a.run, diff.a.devices, diff.same) == (run, (0, 1), True)
