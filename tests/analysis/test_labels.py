"""What stands beside a figure: that its run was imported, and its model's robustness."""

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

import opledger
from opledger.storage.hashing import hash_path
from opledger.storage.imported import Format, Imported
from opledger.storage.records import Purpose, pack
from opledger.storage.robustness import Outcome, Robustness
from tests import commands
from tests.simulator import Simulator, small_run


def test_an_imported_run_is_labelled_wherever_it_shows(folder):
    recorded, statement = small_run("ledger").run, pack(Imported(Format.EXECUTION_TRACE, ()))
    run = small_run("ledger", purpose=Purpose.IMPORTED, statement=statement).run
    note = f"Imported, not recorded: run {run}."
    for args in (["lineage"], ["explain", f"{run}/1"], ["diff"]):
        result = commands.opledger(*args)
        assert (note in result.err, "(imported)" in result.out) == (True, True)
        assert '"imported": true' in commands.opledger(*args, "--json").out
    views = ("ops", "calls", "checkpoints", "audits", "runs")
    query = " union ".join(f"select run, imported from {view}" for view in views)
    result = commands.opledger("sql", "ledger", query, "--json")
    assert {(r["run"], r["imported"]) for r in result.json} == {(recorded, False), (run, True)}
    assert note in result.err
    assert "Imported" not in commands.opledger("sql", "ledger", query, "--run", recorded).err
    with pytest.warns(opledger.LedgerWarning, match=note):
        opledger.open()


def certify(name, radius, **options):
    file = replace(hash_path(name), name=name)
    outcomes = (Outcome.CERTIFIED, Outcome.NOT_CERTIFIED, Outcome.CERTIFIED)
    result = Robustness(file, (file,), file, file, file, "box", False, radius, None, outcomes)
    return Simulator("ledger", 1, purpose=Purpose.ROBUSTNESS, statement=pack(result), **options)


def test_robustness_stands_beside_the_model_with_those_bytes(folder):
    sim = Simulator("ledger", 1)
    for path in ("model.pt", "other.pt"):
        sim.save([sim.op(0)], path, content=path.encode())
    sim.close()
    (folder / "copy.pt").write_text("model.pt")
    (folder / "net.onnx").write_text("no checkpoint")
    certify("copy.pt", 0.1).close()
    certify("copy.pt", 0.2, key=Ed25519PrivateKey.generate()).abandon()
    certify("net.onnx", 0.3).close()

    listed = commands.opledger("lineage", "--json").json
    assert [{(r["radius"], r["ok"]) for r in c["robustness"]} for c in listed] == [
        {(0.1, True), (0.2, False)},
        set(),
    ]
    own, foreign = sorted(
        line for line in commands.opledger("lineage", "copy.pt").out.splitlines() if "Rob" in line
    )
    summary = "2 of 3 inputs certified at radius 0.1, by box."
    assert own == f"Robustness of model.pt [{sim.run}/1]: {summary}"
    assert ("Signed by another key" in foreign, "has findings" in foreign) == (True, True)
    for args in ([], ["net.onnx"]):
        assert "net.onnx (no checkpoint here): 2 of 3" in commands.opledger("lineage", *args).out
    assert "Robustness" not in commands.opledger("lineage", "other.pt").out
    rows = commands.sql("ledger", "select len(checkpoints) n from robustness order by radius")
    assert rows == [{"n": 1}, {"n": 1}, {"n": 0}]
