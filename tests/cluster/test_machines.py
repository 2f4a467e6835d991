"""Runs on a real head and two workers, whose ledger is a folder that only the head has."""

import contextlib
import re
import signal
import threading
import time
import uuid
from pathlib import Path

import psutil
import pytest

from opledger.storage.identity import identity, identity_file
from tests.cluster import resumable
from tests.cluster.aftermath import Aftermath
from tests.cluster.conftest import running_cluster
from tests.cluster.network import ADDRESSES, HEAD, RAY
from tests.commands import OPLEDGER, opledger, script
from tests.s3 import Relay, seaweed

slow = pytest.mark.slow
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def shared_cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def own_cluster():
    """For a test that breaks it."""
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def start(live):
    """Start a run from the head. It gets the attributes `ledger` and `launcher`."""

    def start(cluster, *args, env=None, ledger=None):
        ledger = ledger or cluster.private / uuid.uuid4().hex
        options = ["--address", HEAD, "--ledger", ledger, "--unproven"]
        run = live(*options, *args, on=cluster["head"], env=env)
        run.wait_for("opledger: run ")
        run.ledger, (run.launcher,) = ledger, psutil.Process(run.process.pid).children()
        return run

    return start


TRAIN = [resumable.__file__, 0.05, 10]
PAIR = ["--nnodes", 2, "--nproc-per-node", 1]
INSPECT = f"""
    import os, runpy, sys
    names = "RANK LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK WORLD_SIZE CUDA_VISIBLE_DEVICES"
    names += " MASTER_ADDR NCCL_DEBUG ASKED PRIVATE"
    said = [os.environ.get(name, "-") for name in names.split()]
    print("I am", os.uname().nodename, *said, any(name.startswith("RAY_") for name in os.environ))
    print("to stderr", file=sys.stderr)
    runpy.run_path({resumable.__file__!r}, run_name="__main__")
"""


def test_ranks_meet_across_machines_take_a_signal_and_their_files_reach_the_launcher(
    shared_cluster, start, folder
):
    env = {"NCCL_DEBUG": "INFO", "ASKED": "yes", "PRIVATE": "secret"}
    args = [script(folder, INSPECT), *TRAIN[1:], "graceful"]
    run = start(shared_cluster, "-n", 3, "--env", "ASKED", *args, env=env)
    run.wait_for_save()
    assert [len(shared_cluster[name].processes("ray::NotaryActor")) for name in ADDRESSES] == [
        0,
        2,
        1,
    ]
    run.launcher.send_signal(signal.SIGTERM)
    assert run.finish() == 0, run.output

    rest = f"{ADDRESSES['one']} INFO yes - False"
    assert sorted(re.findall("^I am (.*)$", run.output, re.MULTILINE)) == [
        f"one 0 0 2 0 3 4,6 {rest}",
        f"one 1 1 2 0 3 4,6 {rest}",
        f"two 2 0 1 1 3 4 {rest}",
    ]
    assert run.output.count("to stderr\n") == 3
    after = Aftermath(run.ledger)
    assert after.report.ok
    assert [f"step-{step:08}.pt" for step in after.exact()] == sorted(map(str, Path().glob("*.pt")))
    assert shared_cluster["one"].shell(f"ls {shared_cluster.private}") == ""


@slow
def test_by_default_a_run_takes_every_gpu_and_much_output_arrives_in_whole_lines(
    shared_cluster, start, folder
):
    text = (
        "import os\nfor n in range(30_000): print(os.environ['RANK'] * 50, n)\nprint('.', end='')"
    )
    run = start(shared_cluster, script(folder, f"{text}\nos.system('sleep 300 &')"))
    assert run.finish() == 0
    assert shared_cluster["one"].processes("sleep 300") == []
    lines = run.output.replace(".", "").splitlines()
    for rank in "0123":
        assert [line for line in lines if line.startswith(rank * 50)] == [
            f"{rank * 50} {n}" for n in range(30_000)
        ]


@slow
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-n", 5], "needs 5 GPUs, and the cluster has 4"),
        (["--nnodes", 3], "needs 3 machines"),
        (["--master-addr", ADDRESSES["head"], "--unproven"], "cannot listen on 10.77.0.1, on one"),
        ([], "cannot be used"),
    ],
)
def test_what_the_cluster_cannot_do_is_refused_before_a_run_opens(
    shared_cluster, live, folder, options, cause
):
    run = live("--address", HEAD, *options, script(folder, ""), on=shared_cluster["head"])
    assert run.finish() == 2
    assert cause in run.output
    assert not Path("ledger/runs").exists()


@slow
def test_a_script_that_a_machine_lacks_is_refused(shared_cluster, live):
    name = shared_cluster.private / script(shared_cluster.private, "")
    run = live("--address", HEAD, "--cpu", "-n", 2, name, on=shared_cluster["head"])
    assert run.finish() == 2
    assert re.search("train.py is not .* on (one|two)", run.output), run.output


@slow
def test_a_launcher_on_a_worker_runs_its_own_ranks_and_the_master_comes_first(
    shared_cluster, live, folder
):
    Path("end").touch()
    options = ["--cpu", *PAIR, "--master_addr", ADDRESSES["one"], "--master_port", 23456]
    args = [script(folder, INSPECT), *TRAIN[1:]]
    run = live("--address", HEAD, *options, *args, on=shared_cluster["two"])
    assert run.finish() == 0, run.output
    assert sorted(re.findall(r"I am (\w+ \d)", run.output)) == ["one 0", "two 1"]
    assert Aftermath("ledger").exact() == [1]


@slow
def test_ctrl_c_reaches_remote_ranks_and_a_killed_launcher_leaves_none(shared_cluster, start):
    run = start(shared_cluster, *PAIR, *TRAIN)
    run.wait_for_save()
    run.launcher.send_signal(signal.SIGINT)
    assert run.finish() == 3
    assert "KeyboardInterrupt" in run.output

    run = start(shared_cluster, *PAIR, *TRAIN)
    run.wait_for_save()
    left = [p for name in ("one", "two") for p in shared_cluster[name].processes("resumable.py")]
    run.launcher.kill()
    killed = time.time()
    assert (len(left), psutil.wait_procs(left, 30)[1]) == (2, [])
    after = Aftermath(run.ledger)
    assert all(at > killed - 2 for rank in (0, 1) for at in after.missing(0, rank))


@slow
@pytest.mark.parametrize("victim", ["ray::MachineActor", "ray::DepotActor"])
def test_a_helper_that_is_killed_costs_no_op(shared_cluster, start, victim):
    run = start(shared_cluster, *PAIR, "--max-restarts", 1, *TRAIN)
    run.wait_for_save()
    (process,) = shared_cluster["head" if "Depot" in victim else "two"].processes(victim)
    process.kill()
    run.wait_for("begins at", 2 if "Depot" in victim else 4)
    run.wait_for_save()
    Path("end").touch()
    assert run.finish() == 0, run.output
    after = Aftermath(run.ledger)
    assert after.missing(0, 0) == after.missing(0, 1) == []
    assert len(after.exact()) == len(after.checkpoints)


@slow
def test_an_audit_in_a_partition_names_the_device_and_nothing_is_lost(start):
    # By default Ray gives a machine up too soon for a partition to be both named and healed.
    patient = {"RAY_health_check_failure_threshold": "40"}
    with running_cluster(env=patient) as cluster:
        run = start(cluster, *PAIR, *TRAIN)
        run.wait_for_save()
        cluster.cut_off("two")
        audit = opledger("audit", run.ledger, "--json")
        assert (audit.status, [(f["code"], f["devices"]) for f in audit.json["findings"]]) == (
            1,
            [("unreachable", [1])],
        )
        (stranded,) = cluster["two"].processes("resumable.py")
        assert stranded.status() == "stopped"
        cluster.reconnect("two")
        run.wait_for_save()
        Path("end").touch()
        assert run.finish() == 0, run.output
        after = Aftermath(run.ledger)
        assert after.report.ok
        assert "absent-device" in {gap.code for gap in after.report.runs[0].gaps}
        assert after.missing(0, 1) == []
        assert len(after.exact()) == len(after.checkpoints)


@slow
@pytest.mark.parametrize("fault", ["power_off", "cut_off"])
def test_a_job_restarts_without_a_lost_machine_and_its_lineage_carries_on(
    own_cluster, start, fault
):
    run = start(own_cluster, "--cpu", "-n", 2, "--max-restarts", 1, *TRAIN)
    run.wait_for_save()
    run.wait_for("begins at", 2)
    stranded = own_cluster["two"].processes("resumable.py")
    (rank,) = (int(process.environ()["RANK"]) for process in stranded)
    before = Aftermath(run.ledger).exact()
    getattr(own_cluster, fault)("two")
    lost = time.time()
    run.wait_for("begins at", 4)
    run.wait_for_save()
    Path("end").touch()
    assert run.finish() == 0, run.output
    assert f"The ranks on {ADDRESSES['two']} are lost" in run.output
    assert psutil.wait_procs(stranded, 200)[1] == []

    after = Aftermath(run.ledger)
    assert ("unreachable", [rank]) in after.findings(0)
    assert ("incomplete", [rank]) in after.findings(0)
    assert after.findings(1) == []
    assert after.exact()[: len(before)] == before
    assert all(at > lost - 2 for at in after.missing(0, rank))
    assert after.missing(0, 1 - rank) == []
    assert after.checkpoints[-1].parents[0].startswith(after.runs[0].id)


@slow
def test_notaries_on_other_machines_write_to_s3_and_lose_nothing_in_an_outage(start, monkeypatch):
    def serve(listener):
        with contextlib.suppress(OSError):
            while True:
                near = listener.accept()[0]
                threading.Thread(target=s3._serve, args=(near,), daemon=True).start()

    with contextlib.ExitStack() as stack:
        s3 = stack.enter_context(contextlib.closing(Relay(stack.enter_context(seaweed()))))
        for name, value in s3.environment.items():
            monkeypatch.setenv(name, value)
        cluster = stack.enter_context(running_cluster())
        for name in ADDRESSES:  # Each finds the server on its own loopback.
            listener = stack.enter_context(cluster[name].listen(s3.endpoint.rpartition(":")[2]))
            threading.Thread(target=serve, args=(listener,), daemon=True).start()

        run = start(cluster, *PAIR, *TRAIN, ledger=s3.ledger())
        run.wait_for_save()
        assert cluster["head"].processes("ray::DepotActor") == []
        s3.fail()
        run.wait_for("Sealed files wait on local disk")
        saves = len(list(Path().glob("step-*.pt")))
        time.sleep(20)
        assert len(list(Path().glob("step-*.pt"))) > saves
        Path("end").touch()  # The run's end waits for the ledger too.
        time.sleep(5)
        s3.fail(None)
        assert run.finish() == 0, run.output
        after = Aftermath(run.ledger)
        assert after.report.ok
        assert [gap.code for gap in after.report.runs[0].gaps] == ["unproven-gpu"]
        assert after.missing(0, 0) == after.missing(0, 1) == []
        assert len(after.exact()) == len(list(Path().glob("step-*.pt")))


@slow
def test_a_ray_job_needs_a_ledger_and_a_key_and_may_be_stopped(folder):
    Path("job").mkdir()
    script("job", INSPECT.replace("runpy.run_path", f"os.chdir({str(folder)!r}); runpy.run_path"))
    identity()
    with running_cluster(dashboard=True) as cluster:
        head, ledger = cluster["head"], cluster.private / "ledger"
        where = ["--address", "http://127.0.0.1:8265"]

        def submit(*options, wait=True):
            job = [*where, "--working-dir", folder / "job", *["--no-wait"] * (not wait)]
            job += ["--submission-id", f"job-{len(options)}"]
            run = [*OPLEDGER, "run", "--unproven", *options, "train.py", *TRAIN[1:], "graceful"]
            return head.run(*RAY, "job", "submit", *job, "--", *run, check=False)

        refusal = " ".join(submit().split())
        assert all(words in refusal for words in ("folder vanishes", "--ledger", "--identity"))

        submit("--ledger", ledger, "--identity", identity_file(), *PAIR, wait=False)
        while not list(Path().glob("step-*.pt")):
            assert head.processes("opledger run") or not ledger.exists()
            time.sleep(0.2)
        head.run(*RAY, "job", "stop", *where, "job-8")
        output = head.run(*RAY, "job", "logs", *where, "job-8")
        assert sorted(re.findall(r"I am (\w+ \d).* False", output)) == ["one 0", "two 1"], output
        after = Aftermath(ledger)
        assert after.report.ok, output
        assert len(after.exact()) == len(list(Path().glob("step-*.pt")))
