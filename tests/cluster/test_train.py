"""Real Ray Train jobs. Their GPUs are made up, and their ranks compute on the CPU."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec

import psutil
import pytest

from opledger.storage.identity import VARIABLE
from tests.cluster import train_job
from tests.cluster.conftest import running_cluster
from tests.cluster.network import HEAD
from tests.commands import opledger
from tests.deploy.programs import eventually

pytestmark = pytest.mark.skipif(not find_spec("pandas"), reason="ray[train] is not installed")

STEP = 2 * (2 * train_job.BATCH * train_job.WIDTH**2)
"""One rank's products: the forward pass, and the gradient of the weights."""


@contextlib.contextmanager
def started(folder, *jobs):
    command = [sys.executable, "-P", train_job.__file__, json.dumps(jobs)]
    with (
        open(folder / "output.txt", "w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as driver,
    ):
        try:
            yield driver
            assert driver.wait(250) == 0, (folder / "output.txt").read_text()
        finally:
            driver.kill()


def outcomes(folder):
    return json.loads((folder / "outcome.json").read_text())


def fit(folder, *jobs):
    with started(folder, *jobs):
        pass
    return outcomes(folder)


def products(folder, ledger="ledger"):
    """The tensor_math behind each checkpoint, by its path in Ray Train's storage."""
    return {
        os.path.relpath(saved["path"], folder / "stored"): saved["flops_by_category"]["tensor_math"]
        for saved in opledger("lineage", ledger, "--json").json
        if saved["path"].startswith(str(folder / "stored"))
    }


def test_one_line_gives_a_trainer_a_ledger_with_its_stored_checkpoints(folder, monkeypatch):
    opledger("key", "new", "identity.pem")
    monkeypatch.setenv(VARIABLE, str(folder / "identity.pem"))
    (outcome,) = fit(folder, {"workers": 1, "steps": 2})
    assert outcome["ok"], outcome
    verified = opledger("verify", "--root", outcome["root"], "--json")
    assert (verified.status, verified.json["gaps"]) == (0, [])
    assert products(folder) == {"job/step-1/model.pt": STEP, "job/step-2/model.pt": 2 * STEP}
    assert VARIABLE not in (folder / "rank-0.txt").read_text().split()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "raise"])
def test_lineage_carries_on_through_a_restart(folder, fault):
    (outcome,) = fit(folder, {"fault": fault, "restarts": 1})
    assert outcome["ok"], outcome
    first, second = outcome["runs"]
    # The step that was lost is in no lineage.
    assert products(folder) == {f"job/step-{n}/model.pt": n * 2 * STEP for n in (1, 2, 3)}
    last, *ancestors = opledger("lineage", "ledger", "stored/job/step-3/model.pt", "--json").json
    assert [saved["run"] for saved in (last, *ancestors)] == [second, first]
    assert opledger("verify", "--run", second).status == 0


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_workers_on_other_machines_restart_into_a_ledger_that_only_the_driver_sees(folder):
    with running_cluster() as cluster:
        ledger = cluster.private / "ledger"
        jobs = json.dumps([{"attach": {"ledger": str(ledger)}, "fault": "kill", "restarts": 1}])
        said = cluster["head"].run(sys.executable, "-P", train_job.__file__, jobs, HEAD, cwd=folder)
        (outcome,) = outcomes(folder)
        assert (outcome["ok"], len(outcome["runs"])) == (True, 2), said
        assert products(folder, ledger)["job/step-3/model.pt"] == 3 * 2 * STEP
        assert opledger("verify", ledger, "--run", outcome["runs"][1]).status == 0


@pytest.mark.slow
def test_what_ray_computes_outside_the_workers_is_a_gap(folder):
    (outcome,) = fit(folder, {"workers": 1, "steps": 1, "data": True})
    assert outcome["ok"], outcome
    gaps = opledger("verify", "--json").json["gaps"]
    assert {gap["code"] for gap in gaps} == {"from-host", "unrecorded"}
    assert products(folder) == {"job/step-1/model.pt": STEP}


@pytest.mark.slow
def test_training_gives_the_same_bytes_and_uploads_may_be_asynchronous(folder):
    plain, audited = fit(folder, {"name": "plain", "attach": None}, {"upload": "ASYNC"})
    weights = [(folder / each["checkpoint"] / "model.pt").read_bytes() for each in (plain, audited)]
    assert weights[0] == weights[1]
    assert products(folder) == {f"job/step-{n}/model.pt": n * 2 * STEP for n in (1, 2, 3)}


@pytest.mark.slow
def test_the_users_error_comes_through_and_its_run_is_closed(folder):
    (outcome,) = fit(folder, {"workers": 1, "fault": "raise"})
    assert (outcome["error"], outcome["ok"]) == ("WorkerGroupError", True)
    assert "the user's own" in outcome["message"]
    assert opledger("verify").status == 0


@pytest.mark.slow
def test_a_violation_fails_fit_and_a_stop_is_not_followed_by_a_restart(folder):
    (folder / "limit.toml").write_text(f"max_run_flops = {STEP // 2}")
    (folder / "stop.toml").write_text(f"max_run_flops = {STEP // 2}\nstop_on_violation = true")
    stopping = {"name": "stop", "attach": {"policy": "stop.toml"}, "fault": "wait", "restarts": -1}
    ended, stopped = fit(folder, {"workers": 1, "attach": {"policy": "limit.toml"}}, stopping)
    for outcome in (ended, stopped):
        assert (outcome["error"], len(outcome["runs"])) == ("AuditError", 1)
        assert "policy-run-flops" in outcome["findings"]
    assert (ended["has_result"], stopped["has_result"]) == (True, False)


@pytest.mark.slow
def test_training_does_not_begin_where_samples_cannot_be_kept(folder):
    (folder / "taken").touch()
    (outcome,) = fit(folder, {"workers": 1, "restarts": -1, "attach": {"keep_samples": "taken"}})
    assert f"Cannot keep samples in {folder / 'taken'}" in outcome["message"]
    assert outcome["runs"] == []


@pytest.mark.slow
def test_gpus_are_proven_or_are_a_gap(folder):
    shared, proven, unproven = fit(
        folder,
        {"name": "shared", "gpus": 0.5},
        {"name": "proven", "gpus": 1, "restarts": -1},
        {"gpus": 1, "attach": {"unproven": True}},
    )
    assert "0.5 GPUs" in shared["message"]
    assert ("cannot be used" in proven["message"], proven["runs"]) == (True, [])
    assert "unproven=True" in proven["message"]
    assert unproven["ok"]
    assert "unproven-gpu" in {gap["code"] for gap in opledger("verify", "--json").json["gaps"]}


@pytest.mark.slow
def test_a_hanging_job_can_be_audited_and_an_interrupt_keeps_its_checkpoints(folder):
    with started(folder, {"fault": "wait"}) as driver:
        eventually((folder / "waiting").exists)
        assert opledger("audit", "--json").json["ok"]
        driver.send_signal(signal.SIGINT)
    assert outcomes(folder)[0]["findings"] == ["incomplete"]
    assert products(folder)["job/step-1/model.pt"] == 2 * STEP


@pytest.mark.slow
def test_training_outlives_a_notary_and_fit_then_fails_with_its_result(folder):
    with started(folder, {"fault": "wait", "workers": 1}) as driver:
        eventually((folder / "waiting").exists)
        for process in psutil.Process(driver.pid).children(recursive=True):
            if "".join(process.cmdline()).startswith("ray::NotaryActor"):
                process.kill()
        eventually(lambda: "lost its notary" in (folder / "output.txt").read_text())
        (folder / "go").touch()
    (outcome,) = outcomes(folder)
    assert (outcome["error"], outcome["has_result"]) == ("AuditError", True)
    assert (folder / "stored/job/step-3/model.pt").exists()
