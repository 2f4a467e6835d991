"""Real Ray, real ranks. Ray is only ever started the product's own way."""

import ipaddress
import json
import os
import signal
import time
from pathlib import Path

import pytest

from opledger.demo import train as demo
from tests.commands import baseline, opledger, script, spawn, sql, torchrun


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    result = spawn("demo", "--json", cwd=folder)
    assert result.status == 0, result.err
    return folder / "opledger-demo", result


def test_the_demo_verifies_its_ledger_and_catches_a_changed_byte(demo_run):
    _, result = demo_run
    assert result.json["verified"]["ok"]
    assert [f["code"] for f in result.json["altered"]["findings"]] == ["altered-segment"]
    assert "accuracy" in result.err


def test_the_lineage_of_ddp_equals_the_flops_derived_by_hand(demo_run):
    ledger = demo_run[0] / "ledger"
    first, second = 2 * demo.BATCH * 32 * demo.WIDTH, 2 * demo.BATCH * demo.WIDTH * 10
    step = 2 * first + 3 * second  # The input needs no gradient.
    evaluation = (first + second) * 1000 // demo.BATCH
    shown = opledger("lineage", ledger, "--json").json
    assert [
        (c["path"], c["flops_by_category"]["tensor_math"], c["flops_unclaimed"]) for c in shown
    ] == [
        ("step-30.pt", 2 * 30 * step, 0),
        ("step-60.pt", 2 * 60 * step, 0),
    ]
    query = """select sum(flops) f from ops where category = 'tensor_math'
        group by device order by device"""
    assert sql(ledger, query) == [{"f": 60 * step + 2 * evaluation}, {"f": 60 * step}]
    assert opledger("verify", ledger, "--json").json["gaps"] == []


def test_ddp_saves_the_same_bytes_as_under_torchrun(demo_run, tmp_path):
    baseline(2, demo.__file__, cwd=tmp_path)
    assert (tmp_path / "step-60.pt").read_bytes() == (demo_run[0] / "step-60.pt").read_bytes()


INSPECT = """
    import json, os, sys
    names = sorted(globals())
    with open(f"{sys.argv[1]}-{os.environ['RANK']}.json", "w") as file:
        loaded = [name for name in ("torch", "numpy", "ray") if name in sys.modules]
        seen = [sys.argv[0], sys.argv[2:], sys.path[0], os.getcwd(), __name__, __file__]
        json.dump([dict(os.environ), [*seen, names, loaded]], file)
    os.write(1, b"to stdout\\n")
    os.write(2, b"to stderr\\n")
"""


@pytest.mark.parametrize(
    "target", [["sub/train.py"], ["-m", "sub.train"]], ids=["script", "module"]
)
def test_a_script_gets_what_torchrun_gives_it(folder, target):
    (folder / "sub").mkdir()
    script(folder, INSPECT, "sub/train.py")
    for name in ("cluster", "node", "storage", "summaries", "msgspec", "numpy"):
        (folder / f"{name}.py").write_text("raise SystemExit('shadowed')" * (name != "numpy"))
    args = ["--ledger", "x y", "-n", "--json", "$HOME", "é"]
    result = spawn("run", "-n", 3, *target, "ours", *args, cwd=folder)
    assert result.status == 0, result.err
    (folder / "numpy.py").unlink()
    torchrun(3, *target, "theirs", *args, cwd=folder)

    differ = {
        "MASTER_PORT",
        "TORCHELASTIC_RUN_ID",
        "TORCHELASTIC_ERROR_FILE",
        "TORCHELASTIC_USE_AGENT_STORE",
    }
    for rank in range(3):
        ours, theirs = (
            json.loads(Path(f"{who}-{rank}.json").read_text()) for who in ("ours", "theirs")
        )
        assert ours[1] == theirs[1]
        assert {name for name, _ in ours[0].items() ^ theirs[0].items()} <= differ
        assert differ <= ours[0].keys()
    assert (result.out.count("to stdout\n"), result.err.count("to stderr\n")) == (3, 3)
    assert "\x1b" not in result.out + result.err
    root = sql("ledger", "select root from runs")[0]["root"]
    assert root in result.out
    assert opledger("verify", "--root", root).status == 0
    assert not any(b"$HOME" in file.read_bytes() for file in Path("ledger").rglob("*.*"))


UNTIL_TOLD = """
    import os, signal, subprocess, sys, time, torch
    import torch.distributed as dist

    def save_and_leave(*_):
        torch.save(weights, "last.pt")
        sys.exit(0)

    dist.init_process_group("gloo")
    weights = torch.ones(8, 8) @ torch.ones(8, 8)
    dist.all_reduce(weights)
    if dist.get_rank() == 0:
        torch.save(weights, "first.pt")
        if "graceful" in sys.argv:
            signal.signal(signal.SIGTERM, save_and_leave)
    helper = subprocess.Popen(["sleep", "300"])
    print("ready", flush=True)
    while not os.path.exists("go"):
        time.sleep(0.02)
    if "fail" in sys.argv and dist.get_rank() == 1:
        torch.ones(2, 2) @ torch.ones(2, 2)
        raise RuntimeError("the script's own fault")
    if "fail" in sys.argv:
        time.sleep(300)
    for _ in range(int(os.environ.get("OPS", 0))):
        weights.neg_()
    print("done", flush=True)
"""


def codes(*args):
    return [finding["code"] for finding in opledger("verify", *args, "--json").json["findings"]]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_process_group_seals_everything_and_leaves_no_process(live, folder, number):
    run = live("-n", 2, script(folder, UNTIL_TOLD))
    run.wait_for("audit 1 passed")  # while the script is still running
    run.wait_for("ready", 2)
    os.killpg(run.process.pid, number)
    assert run.finish() == 3
    assert run.output.count("KeyboardInterrupt") == 2 * (number == signal.SIGINT)
    assert codes() == ["incomplete"]
    assert sql("ledger", "select closed, flops from runs") == [{"closed": True, "flops": 2048}]
    assert opledger("lineage", "--json").json[0]["flops"] == 2048
    assert os.listdir("ledger/tmp") == []


def test_a_failing_rank_shows_its_traceback_and_the_others_get_time_to_save(live, folder):
    run = live("-n", 2, script(folder, UNTIL_TOLD), "fail", "graceful")
    run.wait_for("ready", 2)
    Path("go").touch()
    assert run.finish() == 3
    assert "RuntimeError: the script's own fault" in run.output
    assert "rank 1 exited with status 1" in run.output
    assert "boot.py" not in run.output
    assert [c["path"] for c in opledger("lineage", "--json").json] == ["first.pt", "last.pt"]
    assert sql("ledger", "select sum(flops) f from ops where device = 1") == [{"f": 1024 + 16}]
    assert opledger("verify", "--json").json["runs"][0]["state"] == "failed"


def test_the_ranks_end_with_a_launcher_that_is_killed(live, folder):
    run = live("-n", 2, script(folder, UNTIL_TOLD))
    run.wait_for("audit 1 passed")
    run.process.kill()
    assert run.finish() == -signal.SIGKILL
    assert codes() == ["incomplete"]


def test_training_goes_on_when_a_notary_dies_and_the_audit_fails(live, folder):
    run = live("-n", 1, script(folder, UNTIL_TOLD), env={"OPS": "600000"})  # more than a ring
    run.wait_for("audit 1 passed")
    (notary,) = (p for p in run.processes() if p.cmdline()[0].startswith("ray::NotaryActor"))
    notary.kill()
    Path("go").touch()
    assert run.finish() == 1
    assert "done" in run.output
    assert "Rank 0 lost its notary" in run.output
    assert "\x1b" not in run.output
    assert codes() == ["unreachable", "incomplete"]


WATCHER = """
    import ipaddress, os, sys

    def is_local(host):
        try:
            address = ipaddress.ip_address(host)
            return (getattr(address, "ipv4_mapped", None) or address).is_loopback
        except ValueError:
            return host in (None, "", "localhost", os.uname().nodename)

    def refuse(event, args):
        if event in ("socket.connect", "socket.sendto"):
            host = args[1][0] if isinstance(args[1], tuple) else None
        elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
            host = args[0]
        else:
            return
        if not is_local(host):
            with open({log!r}, "a") as log:
                print("outside", event, host, file=log)
            raise OSError("refused by the test")

    with open({log!r}, "a") as log:
        print("watching", *sys.orig_argv[1:3], file=log)
    sys.addaudithook(refuse)
"""


def test_the_embedded_ray_stays_on_loopback_needs_a_token_and_contacts_nothing(live, folder):
    (folder / "site").mkdir()
    script(folder, WATCHER.format(log=str(folder / "watch.log")), "site/sitecustomize.py")
    name = script(
        folder, "import os, time\nprint('ready')\nwhile not os.path.exists('go'): time.sleep(0.02)"
    )
    path = os.pathsep.join([str(folder / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])
    run = live(name, env={"PYTHONPATH": path, "RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": "x"})
    run.wait_for("ready")
    time.sleep(3)  # Ray's head looks for a cloud just after it has started.

    sockets = [s for process in run.processes() for s in process.net_connections()]
    ends = [ipaddress.ip_address(end.ip) for s in sockets for end in (s.laddr, s.raddr) if end]
    assert ends
    assert all((getattr(end, "ipv4_mapped", None) or end).is_loopback for end in ends)
    (gcs,) = (process for process in run.processes() if process.name() == "gcs_server")
    token = Path(gcs.environ()["RAY_AUTH_TOKEN_PATH"])
    assert (gcs.environ()["RAY_AUTH_MODE"], token.stat().st_mode & 0o077) == ("token", 0)

    Path("go").touch()
    assert run.finish() == 0
    log = Path("watch.log").read_text()
    assert "dashboard.py" in log
    assert "outside" not in log
    assert not token.parent.exists()


def test_an_abort_after_the_script_has_succeeded_is_no_failure(folder):
    name = script(
        folder,
        """
        import os, sys

        class Gloo:
            def __del__(self, abort=os.abort):
                abort()

        gloo = Gloo()
        sys.exit(int(os.environ["RANK"]) * 5)
        """,
    )
    assert spawn("run", "--json", name, cwd=folder).json["exits"] == [0]
    result = spawn("run", "--json", "-n", 2, name, cwd=folder)
    assert (result.status, result.json["exits"][1]) == (3, -signal.SIGABRT)


TWO_GPUS = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}', "CUDA_VISIBLE_DEVICES": "5,3"}


@pytest.mark.parametrize(
    ("count", "env", "cause"), [(3, TWO_GPUS, "has 2"), (10**6, {}, "at most")]
)
def test_asking_for_more_devices_than_exist_is_an_error(folder, count, env, cause):
    result = spawn("run", "-n", count, script(folder, "open('ran', 'w')"), cwd=folder, env=env)
    assert result.status == 2
    assert cause in result.err
    assert not Path("ran").exists()
    assert not Path("ledger/runs").exists()
