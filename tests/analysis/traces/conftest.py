import pytest

from tests.commands import opledger


@pytest.fixture
def load(tmp_path):
    """Import into a ledger of its own, and check that `verify` derives the same verdict."""
    ledgers = (tmp_path / f"ledger{number}" for number in range(1000))

    def run(*args):
        ledger = next(ledgers)
        result = opledger("import", *args, "--ledger", ledger, "--json")
        assert result.status in (0, 1), result.err
        found, verified = result.json, opledger("verify", ledger, "--json")
        assert verified.status == result.status == int(not found["ok"])
        assert verified.json["findings"] == found["findings"]
        assert [run["audits"] for run in verified.json["runs"]] == [1]
        found["faults"] = [(each["code"], each["devices"]) for each in found["findings"]]
        found["gap"] = {(each["code"], each["subject"]): each["count"] for each in found["gaps"]}
        return found

    return run


@pytest.fixture
def refusal(tmp_path):
    """The message with which an import is refused. It must leave no ledger behind."""

    def run(*files):
        result = opledger("import", *files, "--ledger", tmp_path / "refused")
        assert result.status == 2, result.out
        assert not (tmp_path / "refused").exists()
        return result.err

    return run
