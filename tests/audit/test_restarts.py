"""What a restart answers for in the runs before it."""

import pytest

from opledger.cli.run import report_run
from opledger.cluster import Outcome
from opledger.storage import layout
from opledger.storage.policy import Policy
from tests.simulator import Simulator


def killed(ledger, close=True, **charter):
    sim = Simulator(ledger, 1, **charter)
    saved = sim.save([sim.op(0, [sim.load(0)], flops=60)])
    sim.audit()
    sim.close([-9]) if close else sim.abandon([-9])
    return sim, saved


def restart(ledger, saved, earlier, **charter):
    sim = Simulator(ledger, 1, earlier=earlier, **charter)
    sim.op(0, [sim.load(0, saved)], 30)
    sim.close()
    return sim


def codes(sim, **options):
    return [finding.code for finding in sim.verify(run=sim.run, **options).findings]


def test_a_restart_does_not_clean_a_parent_that_the_verifier_forbids(tmp_path):
    first, saved = killed(tmp_path)
    again = restart(tmp_path, saved, {first.run: 60})
    assert codes(again) == []
    assert codes(again, policy=Policy(allowed_parents=())) == ["policy-parent"]


@pytest.mark.parametrize("lie", ["flops", "missing", "forgotten"])
def test_what_an_opening_says_of_earlier_runs_is_checked(tmp_path, lie):
    first, _ = killed(tmp_path)
    second, saved = killed(tmp_path, earlier={first.run: 60})
    earlier = {
        "flops": {first.run: 60, second.run: 59},
        "missing": {layout.new_run(): 0},
        "forgotten": {second.run: 60},
    }
    assert codes(restart(tmp_path, saved, earlier[lie])) == ["false-restart"]


@pytest.mark.parametrize("fault", [None, "unclosed", "unrecorded"])
def test_a_restart_excuses_only_how_a_run_ended(tmp_path, capsys, fault):
    first, saved = killed(tmp_path, close=fault != "unclosed")
    unrecorded = [first.run] * (fault == "unrecorded")
    again = restart(tmp_path, saved, {first.run: 60}, unrecorded=unrecorded)
    assert codes(again) == ["incomplete"] * bool(fault)
    outcome = Outcome(again.run, [], None, False, earlier=[first.run])
    result = report_run(again.store, outcome, show=True)
    assert result["ok"] is (fault is None)
    assert f"{first.run}: The run is incomplete" in " ".join(capsys.readouterr().out.split())
    assert (first.run, "unknown-ancestry") in {(gap["run"], gap["code"]) for gap in result["gaps"]}
