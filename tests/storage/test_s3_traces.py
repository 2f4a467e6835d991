"""Importing into a ledger on S3, and exporting from it."""

import pytest

from tests.analysis.traces.made import Trace
from tests.commands import opledger


@pytest.mark.slow
def test_an_import_that_meets_an_outage_waits_whole_in_the_spool(s3, tmp_path, monkeypatch):
    monkeypatch.setattr("opledger.analysis.traces.sealing.PATIENCE", 0.1)
    files, ledger = [], s3.ledger()
    for rank in range(2):
        trace = Trace({}, 2)
        trace.all_reduce(4)
        files.append(trace.save(tmp_path / f"rank{rank}.json"))
    assert opledger("import", *files, "--ledger", ledger).status == 0

    def fail_from_the_first_segment(method, target):
        if method == "PUT" and target.endswith(".arrow"):
            s3.fail()
            return "reset"
        return None

    s3.fault = fail_from_the_first_segment
    result = opledger("import", *files, "--ledger", ledger)
    assert (result.status, "opledger upload" in result.err) == (2, True)
    s3.fail(None)
    assert opledger("upload", ledger).status == 0
    verified = opledger("verify", ledger, "--json")
    assert (verified.status, len(verified.json["runs"])) == (0, 2)
    assert opledger("export", ledger, "-o", tmp_path / "t.json", "--json").json["arrows"] == 1
