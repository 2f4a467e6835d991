import os
import random
import shutil
import subprocess
import sys

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from opledger.audit import Verdict
from opledger.node import Notary
from opledger.storage import layout
from opledger.storage.identity import spell_key
from opledger.storage.records import Signed, public_key, sign
from opledger.storage.store import Store
from opledger.summaries import Checkpoint, Flops, Summary
from tests.commands import opledger
from tests.simulator import Simulator, small_run


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    """A ledger of two runs."""
    ledger = tmp_path_factory.mktemp("honest")
    return small_run(ledger), small_run(ledger)


@pytest.fixture
def ledger(honest, tmp_path):
    return shutil.copytree(honest[0].store.location, tmp_path / "ledger")


def findings(ledger, *options):
    result = opledger("verify", ledger, "--json", *options)
    assert (result.status, result.err) == (int(bool(result.json["findings"])), "")
    assert result.json["ok"] == (not result.json["findings"])
    return result.json["findings"]


def named(found, file):
    return [f["code"] for f in found if f["file"] and file in f["message"]]


def test_an_honest_ledger_verifies(ledger):
    report = opledger("verify", ledger, "--json").json
    assert (report["ok"], report["findings"], report["gaps"]) == (True, [], [])
    assert [(r["state"], r["audits"], r["flops"]) for r in report["runs"]] == [
        ("complete", 3, 12120)
    ] * 2


def test_changing_cutting_or_deleting_any_file_is_a_finding_that_names_it(ledger):
    rng = random.Random(0)
    files = sorted(path for path in ledger.rglob("*") if path.is_file())
    assert len(files) == 2 * (1 + 3 + 2 * 2 * 3)
    for path in files:
        data = path.read_bytes()
        flipped = bytearray(data)
        flipped[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        for changed in (flipped, data[: rng.randrange(len(data))], data + b"\0", None):
            path.unlink() if changed is None else path.write_bytes(changed)
            assert named(findings(ledger), str(path.relative_to(ledger))), (path, changed is None)
        path.write_bytes(data)
    assert findings(ledger) == []


def swap(ledger, a, b):
    data = (ledger / a).read_bytes()
    shutil.copy(ledger / b, ledger / a)
    (ledger / b).write_bytes(data)


@pytest.mark.parametrize("other", [(0, 1), (1, 0)], ids=["in one log", "between devices"])
@pytest.mark.parametrize("with_seals", [False, True])
def test_swapped_segments_are_named(honest, ledger, other, with_seals):
    run = honest[0].run
    swap(ledger, layout.segment(run, 0, 0), layout.segment(run, *other))
    if with_seals:
        swap(ledger, layout.seal(run, 0, 0), layout.seal(run, *other))
    found = findings(ledger)
    assert named(found, layout.segment(run, 0, 0))
    assert found[0]["devices"] == [0]


@pytest.mark.parametrize("with_seal", [False, True])
def test_a_segment_replayed_from_another_run_is_named(honest, ledger, with_seal):
    source, target = (sim.run for sim in honest)
    for path in (layout.segment, layout.seal)[: 1 + with_seal]:
        shutil.copy(ledger / path(source, 1, 1), ledger / path(target, 1, 1))
    assert named(findings(ledger), layout.segment(target, 1, 1))


@pytest.mark.parametrize(
    "name",
    [
        "ops/run={}/device=0/00000003.arrow",
        "ops/run={}/device=0/.hidden",
        "ops/run={}/device=2/00000000.arrow",
        "ops/extra.arrow",
        "runs/{}/seals/device=0/00000003.msgpack",
        "runs/{}/audits/00000000.msgpack",
        "runs/{}/audits/00000004.msgpack",
        "runs/{}/audits/99999999.msgpack",
        "runs/{}/notes.txt",
    ],
)
def test_an_added_file_is_named(honest, ledger, name):
    run = honest[0].run
    path = ledger / name.format(run)
    path.parent.mkdir(exist_ok=True)
    shutil.copy(ledger / layout.segment(run, 0, 0), path)
    assert named(findings(ledger), name.format(run))


def test_a_stray_file_outside_the_formats_folders_is_listed_and_ignored(ledger):
    (ledger / "README.txt").write_text("for the auditor")
    report = opledger("verify", ledger, "--json").json
    assert (report["ok"], report["ignored"]) == (True, ["README.txt"])


def test_a_ledger_signed_with_another_key_needs_that_key_to_be_trusted(tmp_path):
    key = Ed25519PrivateKey.generate()
    sim = small_run(tmp_path, key=key)
    assert named(findings(tmp_path), layout.opening(sim.run)) == ["untrusted-key"]
    assert findings(tmp_path, "--trust", spell_key(public_key(key))) == []


def test_a_signed_summary_that_does_not_follow_from_the_log_is_named(tmp_path):
    class Understating(Notary):
        def sign(self, root):
            summary = Signed(Summary, super().sign(root), "").unchecked
            if summary.device == 1:
                summary = replace(summary, statement=replace(summary.statement, flops=Flops(1)))
            return sign(summary, self._key)

    sim = small_run(tmp_path, notary=Understating)
    (finding,) = findings(tmp_path)
    assert (finding["code"], finding["devices"]) == ("false-summary", [1])
    assert named([finding], layout.verdict(sim.run, 1))


def test_a_notary_that_hides_work_from_the_coordinator_is_caught_offline(tmp_path):
    class Hiding(Notary):
        def answer(self, question, *args):
            answer = super().answer(question, *args)
            return answer._replace(cells={}) if question == "sweep" and self._rank else answer

    sim = small_run(tmp_path, notary=Hiding)
    assert sim.history().checkpoints()[0].lineage.tensor_math == 3000
    assert named(findings(tmp_path), layout.verdict(sim.run, 1)) == ["false-verdict"]


LIES = {
    "flops": lambda v: replace(v, conclusion=replace(v.conclusion, flops=Flops(1))),
    "gaps": lambda v: replace(v, conclusion=replace(v.conclusion, gaps=())),
    "findings": lambda v: replace(v, findings=(), ok=True),
    "root": lambda v: replace(v, root=bytes(32)),
    "proofs": lambda v: replace(v, proofs=v.proofs[::-1]),
    "heads": lambda v: replace(v, heads=(replace(v.heads[0], exit=None), v.heads[1])),
    "parents": lambda v: replace(
        v,
        conclusion=replace(
            v.conclusion, inherited=(Checkpoint("other", 1, None, 0, (), (), {}, {}),)
        ),
    ),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_verdict_that_the_coordinator_signed_falsely_is_named(tmp_path, lie):
    sim = Simulator(tmp_path, 2)
    sim.train(1)
    sim.op(0, category="opaque")
    verdict = sim.close(exits=[0, -9])
    file = layout.verdict(sim.run, 1)
    (tmp_path / file).write_bytes(sign(LIES[lie](verdict), sim.coordinator._key))
    assert named(findings(tmp_path), file) == ["false-verdict"]


def test_a_device_that_answers_a_challenge_wrongly_fails_the_audit(tmp_path):
    class Lazy(Notary):
        def prove(self, request):
            return None if self._rank else super().prove(request)

    small_run(tmp_path, notary=Lazy)
    assert {(f["code"], *f["devices"]) for f in findings(tmp_path)} == {("failed-proof", 1)}


def test_each_audit_has_a_proof_by_every_device_for_its_own_root(honest):
    verdicts = honest[0].history().verdicts
    assert len({proof.commitments for v in verdicts for proof in v.proofs}) == 6


def test_a_run_with_no_closing_verdict_is_checked_as_far_as_it_goes_and_fails(tmp_path):
    sim = Simulator(tmp_path, 2)
    sim.save([sim.train(2)[0]])
    sim.audit()
    sim.train(1)
    sim.abandon()
    report = opledger("verify", tmp_path, "--json").json
    assert [f["code"] for f in report["findings"]] == ["incomplete"]
    assert [(r["state"], r["audits"], r["checkpoints"]) for r in report["runs"]] == [
        ("incomplete", 1, 1)
    ]


def test_a_run_that_is_being_written_is_incomplete_and_not_damaged(tmp_path, monkeypatch):
    sim = Simulator(tmp_path, 2)
    sim.save([sim.train(2)[0]])
    sim.audit()
    shutil.copy(tmp_path / layout.segment(sim.run, 1, 0), tmp_path / layout.segment(sim.run, 1, 1))
    count = Store.count

    def count_as_the_run_goes_on(store, path):
        found = count(store, path)
        sim.op(0)
        sim.seal(0)
        return found

    monkeypatch.setattr(Store, "count", count_as_the_run_goes_on)
    assert [f["code"] for f in findings(tmp_path)] == ["incomplete"]
    (tmp_path / layout.segment(sim.run, 1, 1)).unlink()
    sim.abandon()


def test_a_file_whose_name_is_not_unicode_is_reported_as_text(ledger):
    for folder in (b"", b"ops"):
        with open(os.path.join(bytes(ledger), folder, b"a\xff"), "wb"):
            pass
    assert named(findings(ledger), "ops/a\\udcff") == ["unexpected-file"]


def test_deleting_an_earlier_run_is_a_finding(honest, ledger):
    run = honest[0].run
    for folder in (layout.segments(run), layout.records(run)):
        shutil.rmtree(ledger / folder)
    assert named(findings(ledger), layout.verdict(run, 3)) == ["missing-run"]


def test_an_opening_covers_what_is_new_and_reads_no_other_verdict(tmp_path, monkeypatch):
    old, slow = small_run(tmp_path), Simulator(tmp_path, 1)
    slow.audit()
    second = small_run(tmp_path)
    slow.close()
    read, paths = Store.read, []
    monkeypatch.setattr(Store, "read", lambda self, path: paths.append(path) or read(self, path))
    third = Simulator(tmp_path, 1)
    assert not [path for path in paths if path.startswith(layout.verdicts(old.run))]
    third.close()
    covers = {(cover.run, cover.audits) for cover in third.history().opening.covers}
    assert covers == {(slow.run, 2), (second.run, 3)}


def test_a_published_root_reveals_that_the_latest_run_is_gone(honest, ledger):
    run, root = honest[1].run, honest[1].history().verdicts[-1].root.hex()
    assert findings(ledger, "--root", root) == []
    for folder in (layout.segments(run), layout.records(run)):
        shutil.rmtree(ledger / folder)
    assert findings(ledger) == []
    assert [f["code"] for f in findings(ledger, "--root", root)] == ["unknown-root"]


def test_what_came_after_a_root_is_a_gap(honest, ledger):
    root = honest[0].history().verdicts[0].root.hex()
    report = opledger("verify", ledger, "--json", "--root", root.upper()).json
    assert {(gap["run"], gap["subject"]) for gap in report["gaps"]} == {
        (honest[0].run, "this run after audit 1"),
        (honest[1].run, "this run"),
    }


def test_a_root_cannot_be_planted_in_a_run_that_is_not_being_verified(honest, ledger):
    forged = Simulator(ledger, 1, key=Ed25519PrivateKey.generate())
    root = bytes(range(32))
    verdict = replace(forged.close(), root=root)
    (ledger / layout.verdict(forged.run, 1)).write_bytes(sign(verdict, forged.coordinator._key))
    found = findings(ledger, "--run", honest[0].run, "--root", root.hex())
    assert [f["code"] for f in found] == ["unknown-root"]


def test_one_run_can_be_verified_beside_a_damaged_one(honest, ledger):
    (ledger / layout.segment(honest[0].run, 0, 0)).unlink()
    assert findings(ledger, "--run", honest[1].run) == []


def test_a_verdict_is_not_accepted_as_another_kind_of_record(honest, ledger):
    run = honest[0].run
    assert Signed(Verdict, (ledger / layout.verdict(run, 1)).read_bytes(), "").unchecked.number == 1
    shutil.copy(ledger / layout.verdict(run, 1), ledger / layout.seal(run, 0, 0))
    assert named(findings(ledger), layout.seal(run, 0, 0)) == ["malformed"]


@pytest.mark.parametrize("command", [["verify"], ["lineage"], ["sql", "ledger", "from ops"]])
def test_reading_a_ledger_needs_neither_ray_nor_torch(ledger, command):
    code = "import sys; sys.modules.update(ray=None, torch=None); import opledger.__main__"
    done = subprocess.run(
        [sys.executable, "-c", code, *command], cwd=ledger.parent, capture_output=True
    )
    assert done.returncode == 0, done.stderr
