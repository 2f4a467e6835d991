"""What someone meets who has read only the README."""

from opledger.cli import app
from opledger.storage.identity import identity, public_key, spell_key
from tests.commands import opledger
from tests.simulator import small_run


def test_piped_help_cuts_no_summary_short(monkeypatch):
    monkeypatch.setattr(app, "rich_markup_mode", None)
    commands = opledger("--help").out.partition("Commands:")[2].strip().splitlines()
    assert len(commands) > 20
    assert [line for line in commands if line.endswith("...")] == []


def test_an_auditor_without_a_root_is_told_what_that_leaves_open(folder):
    small_run("ledger")
    trust = ("--trust", spell_key(public_key(identity())))
    result = opledger("verify", *trust)
    assert result.status == 0
    assert "No --root: a latest run that was deleted whole" in result.out
    root = opledger("verify", "--json").json["runs"][0]["root"]
    result = opledger("verify", *trust, "--root", root)
    assert result.out.endswith("The root matches.\n")
