"""Faults in real runs on one machine. Those of several are in test_machines.py."""

import contextlib
import os
import re
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest

from tests.cluster import network, resumable
from tests.cluster.aftermath import Aftermath
from tests.commands import opledger, script, spawn

slow = pytest.mark.slow
pytestmark = pytest.mark.timeout(900)
TRAIN = [resumable.__file__, 0.05, 10]


def rank_of(run, rank):
    return psutil.Process(int(re.findall(rf"rank {rank} is process (\d+)", run.output)[-1]))


def notary_of(run, rank):
    """It is the one that shares the rank's ring."""

    def ring(process):
        return re.search(
            r"(\d+) +/memfd:opledger-ring", Path(f"/proc/{process.pid}/maps").read_text()
        )[1]

    (notary,) = (p for p in run.named("ray::NotaryActor") if ring(p) == ring(rank_of(run, rank)))
    return notary


def audit():
    return [(f["code"], f["devices"]) for f in opledger("audit", "--json").json["findings"]]


def test_a_job_outlives_its_coordinator_and_restarts_after_a_rank_with_its_lineage(live):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--standalone", "--nproc_per_node=2", "--max_restarts=1", f"--master-port={port}"]
    run = live(*options, *TRAIN)
    run.wait_for_save()
    (coordinator,) = run.named("ray::CoordinatorActor")
    coordinator.kill()
    assert audit() == []
    rank_of(run, 1).kill()
    run.wait_for("begins at", 4)
    assert rank_of(run, 0).environ()["MASTER_PORT"] == str(port)
    Path("end").touch()
    assert run.finish() == 0, run.output

    after = Aftermath("ledger")
    first, second = after.runs
    assert (after.findings(0)[0][0], after.findings(1)) == ("incomplete", [])
    assert first.verdicts[-1].mandate
    assert after.missing(0, 0) == after.missing(0, 1) == []
    assert len(after.exact()) == len(list(Path().glob("step-*.pt")))
    assert second.checkpoints()[-1].parents[0].startswith(first.id)
    assert not {d.commitment for d in first.opening.devices} & {
        d.commitment for d in second.opening.devices
    }
    assert opledger("verify", "--run", second.id).status == 0


@slow
def test_restarts_are_counted_as_torchrun_counts_them_and_run_out(folder):
    text = """
        import os, sys
        names = "RESTART_COUNT", "MAX_RESTARTS", "RUN_ID"
        print("attempt", *(os.environ[f"TORCHELASTIC_{name}"] for name in names))
        sys.exit(7)
    """
    result = spawn("run", "--max-restarts", 2, "--json", script(folder, text), cwd=folder)
    first, _ = result.json["earlier"]
    assert (result.status, result.json["exits"]) == (3, [7])
    assert re.findall("attempt (.*)", result.err) == [f"{n} 2 {first}" for n in range(3)]


@slow
def test_training_and_audits_go_on_without_a_notary_and_later_saves_are_lower_bounds(live):
    run = live("-n", 2, *TRAIN)
    run.wait_for_save()
    before = Aftermath("ledger").exact()
    notary_of(run, 1).kill()
    killed = time.time()
    assert audit() == [("unreachable", [1])]
    run.wait_for("(at least")
    Path("end").touch()
    assert run.finish() == 1
    after = Aftermath("ledger")
    assert after.findings(0) == [("unreachable", [1]), ("incomplete", [1])]
    assert after.exact()[: len(before)] == before
    assert after.checkpoints[-1].at_least
    assert after.missing(0, 0) == []
    assert min(after.missing(0, 1)) > killed - 2  # A second, and another for a busy machine.


@slow
def test_a_restart_does_not_excuse_training_that_went_on_unrecorded(live):
    run = live("--max-restarts", 2, *TRAIN)
    run.wait_for_save()
    rank_of(run, 0).kill()
    run.wait_for("begins at", 2)
    run.wait_for_save()
    notary_of(run, 0).kill()
    run.wait_for("lost its notary")
    time.sleep(5)
    rank_of(run, 0).kill()
    run.wait_for("begins at", 3)
    Path("end").touch()
    assert run.finish() == 1, run.output
    _, second, last = Aftermath("ledger").runs
    findings = opledger("verify", "--run", last.id, "--json").json["findings"]
    assert {finding["run"] for finding in findings} == {second.id}


@slow
def test_a_policy_that_stops_an_unrecorded_run_lets_a_restart_record_it_again(live):
    Path("policy.toml").write_text("stop_on_violation = true\nallowed_parents = []")
    run = live("--policy", "policy.toml", "--max-restarts", 1, *TRAIN)
    run.wait_for_save()
    notary_of(run, 0).kill()
    run.wait_for("The policy stops the run")
    while "Restart 1 of 1" not in run.output:  # Keep the first, which is sure to be recorded.
        for later in sorted(Path().glob("step-*.pt"))[1:]:
            later.unlink()
        time.sleep(0.05)
    Path("end").touch()
    assert run.finish() == 0, run.output
    assert "the log has no end" in run.output
    assert Aftermath("ledger").exact()[-1] == 11


@slow
def test_an_audit_names_a_notary_that_hangs_and_passes_once_it_is_back(live):
    run = live("-n", 2, *TRAIN)
    run.wait_for_save()
    (notary := notary_of(run, 0)).suspend()
    assert audit() == [("unreachable", [0])]
    notary.resume()
    run.wait_for_save()
    assert audit() == []
    Path("end").touch()
    assert run.finish() == 0
    after = Aftermath("ledger")
    assert after.report.ok
    assert len(after.exact()) == len(list(Path().glob("step-*.pt")))


@slow
def test_a_checkpoint_that_a_killed_launcher_never_audited_keeps_its_lineage(live):
    run = live("-n", 2, *TRAIN)
    run.wait_for_save()
    (coordinator,) = run.named("ray::CoordinatorActor")
    coordinator.suspend()
    audited = len(list(Path().glob("step-*.pt")))
    while len(saves := sorted(Path().glob("step-*.pt"))) < audited + 2:
        time.sleep(0.05)
    time.sleep(2)
    run.process.kill()
    killed = time.time()
    coordinator.kill()
    run.finish()
    for later in sorted(Path().glob("step-*.pt"))[len(saves) :]:
        later.unlink()
    after = Aftermath("ledger")
    assert saves[-1].name not in [saved.path for saved in after.checkpoints]
    assert all(at > killed - 2 for rank in (0, 1) for at in after.missing(0, rank))

    Path("end").touch()
    resumed = live("-n", 2, *TRAIN)
    assert resumed.finish() == 0, resumed.output
    after = Aftermath("ledger")
    assert after.exact()[-1] == int(saves[-1].stem[5:]) + 1
    assert "unknown-ancestry" not in resumed.output


@slow
def test_a_scheduler_that_signals_every_process_lets_the_script_save_and_the_run_close(live):
    run = live("-n", 2, "--max-restarts", 3, *TRAIN, "graceful")
    run.wait_for_save()
    for process in [psutil.Process(run.process.pid), *run.processes()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGTERM)
    assert run.finish() == 0, run.output
    after = Aftermath("ledger")
    assert (after.report.ok, len(after.runs)) == (True, 1)
    assert len(after.exact()) == len(list(Path().glob("step-*.pt")))


@slow
@pytest.mark.parametrize("freed", [True, False])
def test_a_full_disk_ends_the_logs_and_not_the_training(live, folder, freed):
    if reason := network.why_not():
        pytest.skip(reason)
    with contextlib.closing(network.Machine(dict(os.environ))) as machine:
        (folder / "disk").mkdir()
        machine.shell("ip link set lo up", f"mount -t tmpfs -o size=8m none {folder}/disk")
        disk = Path(f"/proc/{machine.init.pid}/root{folder}/disk")
        run = live("-n", 2, "--ledger", "disk/ledger", *TRAIN, on=machine)
        run.wait_for_save()
        before = Aftermath(disk / "ledger").exact()
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(8 << 20))
        filled = time.time()
        run.wait_for("cannot be written", 2)
        assert "No space left" in run.output
        if freed:
            (disk / "filler").unlink()
        Path("end").touch()
        assert run.finish() == 1, run.output
        after = Aftermath(disk / "ledger")
        assert after.findings(0)[-1] == ("incomplete", [0, 1] * freed)
        assert after.exact()[: len(before)] == before
        assert min(after.missing(0, 0)) > filled - 2
