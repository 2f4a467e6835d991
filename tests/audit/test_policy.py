from pathlib import Path

import pytest

from opledger.audit import Charter
from opledger.errors import UsageError
from opledger.storage.policy import Policy, read_policy
from opledger.storage.rows import Note, Phase
from tests.commands import opledger
from tests.simulator import Simulator

EXAMPLES = Path(__file__).parents[2] / "examples/policies"


def policy(text, encoding="utf-8"):
    Path("policy.toml").write_bytes(text.encode(encoding))
    return read_policy("policy.toml")


def workload(**charter):
    """Lineage 6,050 and ceiling 6,567 at the save, and 7,567 in all."""
    sim = Simulator("ledger", 2, **charter)
    sim.loaded = sim.load(0, path="data.pt")
    weights = sim.train(3)
    sim.op(1, [weights[1]], 500, name="aten.mm", dtype="float16", phase=Phase.FORWARD)
    sim.op(1, flops=7, category="elementwise", dtype="int64")
    sim.save([weights[0]])
    sim.audit()
    sim.op(1, flops=1000, name="aten.mm")
    sim.close()
    return sim


CASES = {
    "max_checkpoint_flops = 6567": [],
    "max_checkpoint_flops = 6566": [("policy-checkpoint-flops", [0])],
    'max_checkpoint_flops = 6050\nlimit_applies_to = "lineage"': [],
    'max_checkpoint_flops = 6049\nlimit_applies_to = "lineage"': [("policy-checkpoint-flops", [0])],
    "max_run_flops = 7567": [],
    "max_run_flops = 7566": [("policy-run-flops", [])],
    "max_run_flops = 0": [("policy-run-flops", [])],
    'allowed_ops = ["sim.*", "all_reduce", "mm"]': [],
    'allowed_ops = ["sim.*", "all_reduce"]': [("policy-op", [1])],
    'allowed_dtypes = ["float32", "torch.float16"]': [],
    'allowed_dtypes = "float32"': [("policy-dtype", [1])],
    "allowed_parents = []": [("policy-parent", [])],
    "inference_only = true": [("policy-training", [0, 1])],
    "inference_only = false": [],
    'forbidden_gaps = ["opaque-op", "unclaimed-flops"]': [],
    'forbidden_gaps = ["unknown-ancestry"]': [("policy-gap", [])],
    'forbidden_gaps = "all"': [("policy-gap", [])],
}


@pytest.mark.parametrize("text", CASES)
@pytest.mark.parametrize("signed", [True, False], ids=["signed in", "applied afterwards"])
def test_each_violation_is_one_finding(folder, text, signed):
    rules = policy(f'{text}\naccepted_gaps = "unknown-ancestry"')
    workload(policy=rules if signed else None)
    result = opledger("verify", "--json", *["--policy", "policy.toml"] * (not signed))
    assert [(f["code"], f["devices"]) for f in result.json["findings"]] == CASES[text]
    assert result.status == bool(CASES[text])


def test_an_auditors_policy_adds_to_the_signed_one(folder):
    workload(policy=Policy(max_run_flops=1))
    policy("max_run_flops = 1e25")
    assert opledger("verify", "--policy", "policy.toml").status == 1


def test_a_parent_is_allowed_by_its_hash_its_name_or_its_run_and_so_are_a_runs_own_saves(folder):
    base = workload()
    file = base.saves[0].file
    for allowed, ok in (
        (file.digest, True),
        (f"{base.run}/1", True),
        (base.run, True),
        ("x", False),
    ):
        sim = Simulator("ledger", 1, policy=Policy(allowed_parents=(allowed,)))
        sim.load(0, sim.save([sim.load(0, base.saves[0])]))
        assert sim.close().ok == ok


def test_forbidden_unclaimed_flops_wait_for_the_end_of_the_run(folder):
    for saves, ok in ((2, True), (1, False)):
        sim = Simulator("ledger", 1, policy=Policy(forbidden_gaps=("unclaimed-flops",)))
        for model in [sim.op(0, flops=5, training=True) for _ in "ab"][:saves]:
            sim.save([model])
            assert sim.audit().ok
        sim.event(0, Note("from-host"))
        assert sim.close().ok == ok


@pytest.mark.parametrize(
    "number", ["1e25", "1.0E+25", '"1e25"', "10_000_000_000_000_000_000_000_000", '"10_000e21"']
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_limit_is_exact_however_it_is_typed_or_saved(folder, number, encoding):
    assert policy(f"# é\r\nmax_run_flops = {number}\r\n", encoding) == Policy(max_run_flops=10**25)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_run_flop = 1", "Did you mean 'max_run_flops'"),
        ("Inference-Only = true", "Did you mean 'inference_only'"),
        ('forbidden_gaps = ["opaque"]', "Did you mean 'opaque-op'"),
        ('allowed_dtypes = ["bf16"]', "Did you mean 'bfloat16'"),
        ('limit_applies_to = "lineages"', "Did you mean 'lineage'"),
        ("[limits]\nmax_run_flops = 1", "all keys belong at the top"),
        ('inference_only = "false"', "true or false"),
        *(
            (f"max_run_flops = {n}", "whole number")
            for n in ("-1", "0.5", "inf", "nan", "true", '"1,5"', "1e999999")
        ),
        ("audit_every = 10", "such as 10m"),
        ("max_run_flops = ", "line 1|end of document"),
        ("# max_run_flops = 1", "sets nothing"),
    ],
)
def test_a_mistake_in_a_policy_is_an_error_that_names_it(folder, text, cause):
    with pytest.raises(UsageError, match=cause):
        policy(text)


def test_a_policy_in_utf_16_says_how_to_save_it(folder):
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        policy("max_run_flops = 1", "utf-16")


def test_an_option_cannot_loosen_a_policy(folder):
    rules = policy('audit_every = "10m"\nforbidden_gaps = ["unproven-gpu"]')
    Path("train.py").touch()
    assert Charter(policy=rules, audit_every=60).audit_every == 60
    for options in (["--audit-every", "1h"], ["--unproven"], ["--policy", "policy.toml"]):
        result = opledger("run", "--policy", "policy.toml", *options, "train.py")
        assert result.status == 2
        assert "cannot loosen" in result.err or "more than once" in result.err
    assert not Path("ledger").exists()


@pytest.mark.parametrize(("name", "limit"), [("eu-ai-act", 10**25), ("california-sb-53", 10**26)])
def test_the_example_policies_hold_their_thresholds(name, limit):
    assert read_policy(EXAMPLES / f"{name}.toml").max_checkpoint_flops == limit
    assert "not legal advice" in (EXAMPLES / f"{name}.toml").read_text()
