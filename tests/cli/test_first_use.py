"""What someone meets who has read only the README."""

import pytest
from typer.main import get_command

from opledger.cli import app
from opledger.storage.identity import identity, public_key, spell_key
from tests.commands import opledger, spawn
from tests.simulator import Simulator, small_run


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


def test_each_option_of_torchrun_is_taken_or_its_error_says_what_to_do():
    from torch.distributed.run import get_args_parser

    ours = {name for each in get_command(app).commands["run"].params for name in each.opts}
    theirs = {name for action in get_args_parser()._actions for name in action.option_strings}
    lacking = theirs - ours - {"-h", "--help"}
    assert "--log_dir" in lacking
    for name in lacking:
        result = opledger("run", name, "1", "train.py")
        assert (result.status, f"lacks torchrun's {name}. " in result.err) == (2, True), name
    assert "--ledger" in opledger("run", "--legder", "a", "train.py").err


def test_a_downloaded_models_gap_names_the_command_that_avoids_it(folder):
    elsewhere = Simulator("elsewhere", 1)
    downloaded = elsewhere.save([elsewhere.op(0)], content=b"weights")
    (folder / "downloaded.pt").write_bytes(b"weights")

    def fine_tune(ledger):
        sim = Simulator(ledger, 1)
        sim.save([sim.op(0, [sim.load(0, downloaded)], 4)])
        sim.close()
        return opledger("verify", ledger).out

    assert "`opledger declare-flops PATH FLOPS`" in fine_tune("undeclared")
    assert opledger("declare-flops", "downloaded.pt", "1e3").status == 0
    assert "unknown-ancestry" not in fine_tune("ledger")


def test_a_later_declaration_gives_the_root_that_covers_it_and_the_run(folder):
    small_run("ledger")
    (folder / "downloaded.pt").write_bytes(b"weights")
    said = opledger("declare-flops", "downloaded.pt", "1e3").out
    report = opledger("verify", "--root", said.partition("Root: ")[2].split()[0], "--json").json
    assert (report["ok"], len(report["runs"])) == (True, 2)
    assert "after-root" not in [gap["code"] for gap in report["gaps"]]
    root = opledger("declare-flops", "downloaded.pt", "1e4", "--json").json["root"]
    assert opledger("verify", "--root", root).status == 0


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["declare-flops", "distilbert/distilgpt2", "1e19"], "hub/models--OWNER--NAME"),
        (["verify", "--trust", "lab.pub"], "no file has that name"),
        (["explain"], "Name a checkpoint"),
        (["explain", "my ledger"], "`opledger lineage 'my ledger'`"),
        (["sql"], "Give a query"),
        (["audit"], "Name the live job's ledger"),
    ],
)
def test_a_first_guess_is_told_what_to_type(folder, words, advice):
    small_run("ledger")
    (folder / "my ledger").symlink_to("ledger")
    result = opledger(*words)
    assert (result.status, advice in result.err) == (2, True), result.err


def test_accents_are_printed_in_a_locale_that_lacks_them(folder):
    (folder / "modèle.pt").write_bytes(b"weights")
    opledger("declare-flops", "modèle.pt", "1e3")
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert spawn("lineage", "--json", cwd=folder, env=plain).json[0]["path"] == "modèle.pt"
