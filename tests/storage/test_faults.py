"""Writing a ledger on a disk that fails."""

import contextlib
import errno
import itertools
import json
import os
import subprocess
import sys

import pytest

from opledger.audit import History, verify
from opledger.errors import DamageError, UsageError
from opledger.storage.identity import trusted_keys
from opledger.storage.records import Exit
from opledger.storage.store import Store
from tests.commands import script
from tests.simulator import Simulator


class FailingOs:
    """`os`, whose nth file operation fails. If it `stays` down, nothing can even be cleaned up."""

    OPERATIONS = ("open", "write", "fsync", "link", "unlink", "mkdir", "stat", "scandir")

    def __init__(self, nth, stays):
        self.calls, self.struck = itertools.count(), False
        self._nth, self._stays = nth, stays

    def __getattr__(self, name):
        def call(*args, **options):
            number = next(self.calls)
            if number == self._nth or (self._stays and number > self._nth):
                self.struck = True
                if name == "write":
                    os.write(args[0], args[1][: len(args[1]) // 2])
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return getattr(os, name)(*args, **options)

        return call if name in self.OPERATIONS else getattr(os, name)


@contextlib.contextmanager
def failing(nth, stays):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("opledger.storage.folder.os", disk := FailingOs(nth, stays))
        with contextlib.suppress(OSError, UsageError, DamageError):
            yield disk


@pytest.mark.parametrize("stays", [False, True], ids=["once", "for-good"])
def test_a_file_is_whole_or_absent_whichever_operation_fails(tmp_path, stays):
    outcomes = set()
    for nth in itertools.count():
        store, returned = Store(tmp_path / str(nth)), False
        with failing(nth, stays) as disk:
            store.create("runs/a/b", b"whole")
            returned = True
        found = tuple(map(store.read, store.files("runs")))
        assert found == (b"whole",) or not (found or returned)
        outcomes.add((found, returned))
        if not disk.struck:
            break
    assert len(outcomes) == 3


@pytest.mark.parametrize(
    ("stride", "stays"),
    [
        (13, False),
        pytest.param(1, False, marks=pytest.mark.slow),
        pytest.param(1, True, marks=pytest.mark.slow),
    ],
)
def test_a_ledger_verifies_whichever_file_operation_of_a_run_fails(tmp_path, stride, stays):
    states = set()
    for nth in itertools.count(0, stride):
        ledger, sim, audited, closed = tmp_path / str(nth), None, False, False
        with failing(nth, stays) as disk:
            Store(ledger).prepare()
            sim = Simulator(ledger, 1)
            sim.save([sim.op(0, flops=5)])
            audited = bool(sim.audit().conclusion.checkpoints)
            sim.notaries[0].close(Exit(0))
            closed = sim.coordinator.audit(None).ok
        if sim:
            sim.notaries[0].close(Exit(0))

        store = Store(ledger)
        report = verify(store, trusted_keys())
        assert {finding.code for finding in report.findings} <= {"incomplete"}, nth
        assert report.ok or not closed
        states |= {run.state for run in report.runs}
        if audited:
            (saved,) = History(store).read(store.runs()).checkpoints(sim.run)
            assert (saved.flops, report.runs[0].checkpoints) == (5, 1)
        if not disk.struck:
            break
    assert closed
    assert states == {"complete", "incomplete"}


FILLS = """
    import contextlib, json, os
    from opledger.storage.records import Exit
    from tests.commands import opledger
    from tests.simulator import Simulator

    sim = Simulator("disk/ledger", 1)
    sim.save([sim.op(0, flops=5)])
    sim.audit()
    for _ in range(40):
        sim.op(0, flops=1)
        sim.seal()
    failure = sim.notaries[0].close(Exit(0))[1]
    with contextlib.suppress(OSError), open("disk/rest", "wb", buffering=0) as rest:
        while rest.write(bytes(4096)):
            pass
    open("weights", "w").write("w")
    refusal = opledger("declare-flops", "weights", 1, "--ledger", "disk/ledger")
    os.system("mount -o remount,ro disk")
    read_only = opledger("declare-flops", "weights", 1, "--ledger", "disk/ledger")
    report = opledger("verify", "disk/ledger", "--json").json
    print(json.dumps([failure, vars(refusal), vars(read_only), report]))
"""


def test_on_a_disk_that_fills_and_turns_read_only_what_was_sealed_verifies(folder, pytestconfig):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=160k none disk && "$@"', "sh"]
    os.mkdir("disk")
    if subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace of its own")
    env = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    output = subprocess.check_output([*mount, sys.executable, script(folder, FILLS)], env=env)
    failure, refusal, read_only, report = json.loads(output)
    assert "No space left on device" in failure
    assert (refusal["status"], read_only["status"]) == (2, 2)
    assert "No space left on device" in " ".join(refusal["err"].split())
    assert "Read-only file system" in " ".join(read_only["err"].split())
    assert [finding["code"] for finding in report["findings"]] == ["incomplete"]
    assert (report["runs"][0]["checkpoints"], report["ignored"]) == (1, [])
    assert 2 < report["runs"][0]["ops"] < 42
