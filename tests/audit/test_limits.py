"""A FLOP limit passes only where the whole figure is known."""

import re
from pathlib import Path

import pytest

from opledger.api import declare_flops, record
from opledger.audit import Charter, Schedule
from opledger.audit.certificate import read_certificate
from opledger.audit.parents import read_parents
from opledger.errors import UsageError
from opledger.storage.identity import trusted_keys
from opledger.storage.policy import Policy, read_policy
from opledger.storage.rows import Load, Note
from tests.analysis.traces.made import save_dumps
from tests.audit.test_ancestry import run
from tests.audit.test_succession import succeed
from tests.commands import opledger
from tests.simulator import Simulator

LIMITS = {
    "run": "max_run_flops = 100",
    "ceiling": "max_checkpoint_flops = 100",
    "lineage": 'max_checkpoint_flops = 100\nlimit_applies_to = "lineage"',
}


def policy(text):
    Path("policy.toml").write_text(text)
    return read_policy("policy.toml")


def codes(*options):
    return [finding["code"] for finding in opledger("verify", "--json", *options).json["findings"]]


def noted(code):
    return lambda sim: sim.event(0, Note(code, "It"))


# What a run does before it saves the result, the gap, and the limits that this leaves unchecked.
CASES = {
    "download": (lambda sim: sim.load(0), "unknown-ancestry", "ceiling lineage"),
    "unused file": (lambda sim: sim.load(0) and sim.op(0), "unknown-ancestry", "ceiling"),
    "host": (lambda sim: sim.event(0, Load(None, None)), "unknown-ancestry", "ceiling lineage"),
    "opaque": (lambda sim: sim.op(0, category="opaque"), "opaque-op", "run ceiling lineage"),
    **{
        code: (noted(code), code, "run ceiling lineage")
        for code in ("unrecorded", "child-process", "outside-call")
    },
    "batch": (noted("from-host"), None, ""),
}


@pytest.mark.parametrize("on", LIMITS)
@pytest.mark.parametrize("case", CASES)
def test_a_limit_fails_where_its_own_figure_leaves_compute_out(folder, case, on):
    act, gap, unchecked = CASES[case]
    sim = Simulator("ledger", 1, policy=policy(LIMITS[on]))
    sim.save([sim.op(0, [act(sim)], 10)])
    sim.close()
    expected = ["unchecked-limit"] * (on in unchecked)
    assert codes() == expected
    assert codes("--policy", "policy.toml") == expected * 2
    (saved,) = sim.history().checkpoints()
    assert saved.ceiling_at_least == ("ceiling" in unchecked)
    if expected:
        advice = re.search(r'accepted_gaps = \["(.*)"\]', sim.verify().findings[0].message)
        assert advice[1] == gap
        policy(f"{LIMITS[on]}\n{advice[0]}")
        assert codes("--policy", "policy.toml") == expected  # The signed policy is not loosened.


def test_only_a_gap_that_matters_to_a_limit_can_be_accepted(folder):
    with pytest.raises(UsageError, match="'all' is no gap that keeps a limit"):
        policy('accepted_gaps = "all"')


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize(("figure", "found"), [("90", []), ("91", ["policy-checkpoint-flops"])])
def test_a_figure_declared_after_the_run_settles_its_limit(folder, signed, figure, found):
    rules, options = policy(LIMITS["ceiling"]), ["--policy", "policy.toml"] * (not signed)
    download = run("elsewhere", 1, name="download.pt")
    tuned = run("ledger", 10, [download], policy=rules if signed else None)

    def outcome():
        report = opledger("report", "--run", tuned.run, *options)
        assert report.status == bool(codes("--run", tuned.run, *options))
        page = Path("report.html").read_text()
        if signed:
            status = opledger("status", "--run", tuned.run, "--json").json[0]
            assert [finding["code"] for finding in status["findings"]] == codes("--run", tuned.run)
            assert status["verdict"]["ok"] == (not report.status)
            assert ("Finding" in opledger("lineage", "model.pt").err) == report.status
        return codes("--run", tuned.run, *options), ">not checked<" in page, "over the lim" in page

    assert outcome() == (["unchecked-limit"], True, False)
    assert "declare-flops" in opledger("verify", *options).out
    opledger("declare-flops", "download.pt", figure)
    assert outcome() == (found, False, bool(found))
    assert "checkpoint 1 (model.pt) include a declared figure" in opledger("verify").out
    policy('forbidden_gaps = "declared-flops"')
    assert "policy-gap" in codes("--run", tuned.run, "--policy", "policy.toml")


def certified():
    Path("model.pt.intoto.json").unlink(missing_ok=True)
    assert opledger("certificate", "issue", "model.pt").status == 0
    said = opledger("certificate", "check", "model.pt.intoto.json", "model.pt", "--json").json
    return said["checkpoint"]["flops"], said["root"]


def test_a_certificates_root_covers_the_figures_declared_since(folder):
    download = run("elsewhere", 1, name="download.pt")
    tuned = run("ledger", 10, [download])
    assert certified() == (10, opledger("verify", "--json").json["runs"][0]["root"])
    for figure in (50, 70):
        late = declare_flops("download.pt", figure)
        declare_flops("download.pt", 1)
        assert certified() == (10 + figure, late.root)
        verified = opledger("verify", "--run", tuned.run, "--root", late.root, "--json").json
        assert verified["ok"]
        assert "after-root" not in {gap["code"] for gap in verified["gaps"]}


def test_no_certificate_has_a_root_that_covers_only_part_of_its_figure(folder):
    download = run("elsewhere", 1, name="download.pt")
    sim = Simulator("ledger", 1)
    sim.save([sim.op(0, [sim.load(0, download)], 10)], "model.pt")
    sim.audit()
    declare_flops("download.pt", 50)
    sim.close()
    assert "Repeat one" in opledger("certificate", "issue", f"{sim.run}/1").err
    again = declare_flops("download.pt", 50)
    assert opledger("certificate", "issue", f"{sim.run}/1", "-o", "c.json").status == 0
    assert read_certificate("c.json", trusted_keys())[0].predicate.root == again.root


def test_a_session_shows_a_figure_that_was_declared_after_it(folder):
    torch = pytest.importorskip("torch")
    torch.save(torch.ones(3), "download.pt")
    with record("ledger") as session:
        torch.save(torch.load("download.pt"), "model.pt")
    declare_flops("download.pt", 50)
    assert [(saved.flops, saved.at_least) for saved in session.checkpoints] == [(50, False)]
    assert "declared-flops" in {gap.code for gap in session.gaps}


@pytest.mark.parametrize(("dropped", "found"), [(90, []), (91, ["unchecked-limit"])])
def test_unclaimed_flops_matter_only_if_they_could_put_a_lineage_over(folder, dropped, found):
    sim = Simulator("ledger", 1, policy=policy(LIMITS["lineage"]))
    sim.op(0, flops=dropped, training=True)
    sim.save([sim.op(0, flops=10)])
    sim.close()
    assert codes() == found


def test_a_run_that_recorded_nothing_is_not_under_its_limit(folder):
    Simulator("ledger", 1, policy=policy(LIMITS["run"])).close()
    assert codes() == ["unchecked-limit"]


@pytest.mark.parametrize(
    "rule", ["inference_only = true", "allowed_parents = []", LIMITS["ceiling"], LIMITS["run"]]
)
def test_dumps_that_list_no_computation_pass_no_limit_on_it(folder, rule):
    policy(rule)
    dumps = save_dumps(folder / "dumps", {"0": [0, 1]}, [[("0", "all_reduce", True)]] * 2)
    result = opledger("import", dumps, "--policy", "policy.toml", "--json")
    assert (result.status, result.json["ok"]) == (1, False)
    assert set(codes()) == {"unchecked-limit"}


@pytest.mark.parametrize(
    ("text", "found"),
    [
        (LIMITS["ceiling"], ["unchecked-limit"]),
        (LIMITS["ceiling"] + '\naccepted_gaps = "stale-parent"', []),
        ('forbidden_gaps = "stale-parent"', ["policy-gap"]),
    ],
)
def test_a_policy_sees_that_a_parents_own_ledger_has_raised_its_figure(folder, text, found):
    parent = run("theirs", 1, [run("elsewhere", 1, name="download.pt")], "parent.pt")
    opledger("declare-flops", "download.pt", "1", "--ledger", "theirs")
    run("ledger", 1, [parent], parents=read_parents(["theirs"], trusted_keys()))
    opledger("declare-flops", "download.pt", "1000", "--ledger", "theirs")
    policy(text)
    options = "--parents", "theirs", "--policy", "policy.toml"
    assert codes(*options) == found
    assert opledger("report", *options).status == bool(found)


def test_a_policy_can_forbid_what_the_root_does_not_cover(folder):
    sim = Simulator("ledger", 1)
    roots = [sim.audit().root.hex(), sim.close().root.hex()]
    policy('forbidden_gaps = "after-root"')
    assert [codes("--root", r, "--policy", "policy.toml") for r in roots] == [["policy-gap"], []]


def lose_a_machine(rules):
    sim = Simulator("ledger", 2, policy=rules)
    weights = sim.train(1, flops=1)
    before = sim.save([weights[0]], "before.pt")
    sim.audit()
    after = sim.save([sim.op(0, [weights[0]], 1)], "after.pt")
    sim.end(0)
    closing = succeed(sim, [1]).coordinator.audit(None)
    sim.end(1)
    return sim, closing, {"before": before, "after": after}


@pytest.mark.parametrize(
    ("text", "resumed", "ok"),
    [
        ("", "after", True),
        (LIMITS["run"], "before", False),
        (LIMITS["ceiling"], "after", False),
        (LIMITS["run"] + '\naccepted_gaps = "unrecorded"', "after", True),
    ],
)
def test_a_restart_claims_no_more_than_is_known_of_a_lost_machine(folder, text, resumed, ok):
    rules = policy(f"{text}\nstop_on_violation = true")
    first, closing, saves = lose_a_machine(rules)
    again = Simulator("ledger", 1, policy=rules, earlier={first.run: 23})
    again.save([again.op(0, [again.load(0, saves[resumed])], 1)])
    verdict = again.close()
    assert set(codes("--run", again.run)) == (set() if ok else {"unchecked-limit"})
    assert verdict.conclusion.checkpoints[0].ceiling_at_least == (resumed == "after")
    schedule = Schedule(again.run, Charter(policy=rules), [])
    assert not any(map(schedule.violated, (closing, verdict)))
    schedule.close()


@pytest.mark.parametrize(("trouble", "stops"), [("unreachable", False), ("download", True)])
@pytest.mark.parametrize("accepted", [(), ("unknown-ancestry", "unrecorded")])
def test_a_run_is_told_at_once_and_stopped_only_for_what_lasts(folder, trouble, stops, accepted):
    rules = Policy(max_checkpoint_flops=100, stop_on_violation=True, accepted_gaps=accepted)
    sim = Simulator("ledger", 2, policy=rules)
    weights = sim.train(1, flops=1)
    sim.save([sim.load(0) if trouble == "download" else weights[0]])
    sim.log(0)
    verdict = succeed(sim, [1] * (trouble == "unreachable")).coordinator.audit(sim.now())
    schedule = Schedule(sim.run, sim.charter, [])
    assert schedule.violated(verdict) == (stops and not accepted)
    told = [schedule.with_limits(each) for each in (verdict, succeed(sim).close())]
    assert ("unchecked-limit" in {f.code for f in told[0].findings}) == (not accepted)
    assert (told[1].ok, told[1].findings) == (bool(accepted), ())
    assert sim.verify().ok == bool(accepted)
    schedule.close()
