"""What a dishonest signer can write gives a finding or a message. `fuzz/` finds the cases."""

import base64
import json
from pathlib import Path

import pytest

from opledger.audit import History, certificate, verify
from opledger.storage import layout
from opledger.storage.chain import Chain
from opledger.storage.identity import identity, trusted_keys
from opledger.storage.medium import UnreachableError
from opledger.storage.store import Store
from tests.commands import opledger
from tests.forgery import changed, forged, readers, statements, varied_ledger

BODY = ("body", "packed")
SAVED = (*BODY, "conclusion", "checkpoints", 0)
FILES = {
    "opening": layout.opening,
    "verdict": lambda run: layout.verdict(run, 1),
    "segment": lambda run: layout.segment(run, 0, 0),
}
LIES = {
    "impossible time": ("lineage", "verdict", (*SAVED, "time"), 10**400),
    "impossible FLOP count": ("sql", "verdict", (*SAVED, "unclaimed"), 10**40),
    "out of order": ("lineage", "verdict", (*SAVED, "spans"), {"x/tensor_math": [[9, 0]]}),
    "impossible rank": ("explain", "verdict", (*SAVED, "devices"), [-1]),
    "Expected `object`": ("verify", "opening", (*BODY, "declaration"), b"\x90"),
    "1970 and 9999": ("diff", "segment", (0, "time"), -(1 << 63)),
    "impossible number of blocks": ("sql", "segment", (0, "writes"), -1),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    varied_ledger(ledger := tmp_path_factory.mktemp("ledger"))
    return Store(ledger)


@pytest.mark.parametrize("problem", LIES)
def test_a_signed_lie_is_a_finding_and_crashes_no_reader(store, tmp_path, problem):
    command, kind, place, value = LIES[problem]
    file = FILES[kind](store.runs()[-1])
    with forged(store.location, file, changed(file, store.read(file), place, value)):
        assert readers(store.location, tmp_path)[command]().status in (0, 1, 2)
        assert any(problem in each.message for each in verify(store, trusted_keys()).findings)


STATED = (*BODY, "statement", "packed")
FALSE_STATEMENTS = {
    "no result": (0, STATED[:-1], None, "missing or malformed"),
    "an unknown outcome": (0, (*STATED, "outcomes"), ["proven"], "missing or malformed"),
    "no number as a radius": (0, (*STATED, "radius"), float("nan"), "impossible radius"),
    "a negative radius": (0, (*STATED, "radius"), -1.0, "impossible radius"),
    "a range that runs backward": (0, (*STATED, "clip"), [1.0, 0.0], "radius or range"),
    "no sources": (1, STATED[:-1], b"\x90", "missing or malformed"),
    "a rank missing twice": (1, (*STATED, "missing"), [2, 2], "a rank twice"),
    "a rank outside the run": (1, (*STATED, "sources", 0, "rank"), -1, "impossible rank"),
    "a negative count": (1, (*STATED, "uncompared"), {"send": -5}, "impossible count"),
}


@pytest.fixture(scope="module")
def stated(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("ledger"))
    runs = statements(store.location, tmp_path_factory.mktemp("scratch"))
    assert not History(store).read(runs).damage
    return store, runs


@pytest.mark.parametrize("lie", FALSE_STATEMENTS)
def test_a_statement_that_cannot_be_true_is_damage(stated, tmp_path, lie):
    (store, runs), (which, place, value, problem) = stated, FALSE_STATEMENTS[lie]
    file, run = layout.opening(runs[which]), runs[which]
    with forged(store.location, file, changed(file, store.read(file), place, value)):
        (finding,) = verify(store, trusted_keys(), run=run).findings
        assert (finding.code, problem in finding.message) == ("malformed", True)
        for command in ("report", "export"):
            assert opledger(command, store.location, "--run", run, "-o", tmp_path / command).status


def test_the_forger_is_not_caught_when_it_tells_the_truth(store):
    file = layout.segment(store.runs()[-1], 0, 0)
    with forged(store.location, file, changed(file, store.read(file), (0, "module"), "other")):
        assert verify(store, trusted_keys()).ok


@pytest.mark.parametrize("command", ["verify", "sql", "explain"])
def test_an_outage_in_the_middle_of_reading_is_not_taken_for_a_lie(store, monkeypatch, command):
    def unreachable(*_):
        raise UnreachableError("Cannot reach it.")

    monkeypatch.setattr(Chain, "columns" if command == "sql" else "segment", unreachable)
    result = readers(store.location, ".")[command]()
    assert (result.status, "Cannot reach it." in result.err) == (2, True)


@pytest.mark.parametrize(
    "lie", [{"time": 10**30}, {"spans": {"x/tensor_math": [["9", "0"]]}}, {"number": -1}]
)
def test_a_certificate_with_an_impossible_figure_is_refused(store, folder, lie):
    opledger("certificate", "issue", "tuned.pt", "--ledger", store.location, "-o", "c")
    envelope = json.loads(Path("c").read_text())
    statement = json.loads(base64.b64decode(envelope["payload"]))
    payload = json.dumps(statement | {"predicate": statement["predicate"] | lie}).encode()
    signature = identity().sign(certificate._authenticated(envelope["payloadType"], payload))
    envelope["payload"] = base64.b64encode(payload).decode()
    envelope["signatures"][0]["sig"] = base64.b64encode(signature).decode()
    Path("c").write_text(json.dumps(envelope))
    result = opledger("certificate", "check", "c", ".")
    assert (result.status, "is not an opledger certificate" in result.err) == (2, True)
