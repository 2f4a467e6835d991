"""A ledger as it reaches an auditor."""

import os
import shutil
from pathlib import Path

import pytest

from opledger.storage import layout
from opledger.storage.store import Store
from tests.commands import opledger
from tests.simulator import small_run

LITTER = {
    ".DS_Store": b"\0\0\0\1Bud1",
    "._00000000.arrow": b"\0\5\x16\7",
    "Thumbs.db": b"\xd0\xcf\x11\xe0",
    "desktop.ini": b"[.ShellClassInfo]\r\n",
    "opening.msgpack:Zone.Identifier": b"[ZoneTransfer]\r\n",
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return small_run(tmp_path_factory.mktemp("sent") / "ledger")


@pytest.fixture
def run(original, folder):
    shutil.copytree(original.store.location, "ledger")
    return original.run


def refusal(*words):
    result = opledger(*words)
    assert result.status == 2
    return " ".join(result.err.split())


def test_it_verifies_after_a_zip_file_and_a_desktop_and_lists_their_litter(run):
    clean = opledger("verify", "--json").json
    for inside, _, _ in os.walk("ledger"):
        for name, data in LITTER.items():
            Path(inside, name).write_bytes(data)
    shutil.make_archive("sent", "zip", ".", "ledger")
    assert "unpack it first" in refusal("verify", "sent.zip")
    shutil.unpack_archive("sent.zip", "got here")
    os.mkdir("got here/__MACOSX")
    assert "its folder 'ledger' does" in refusal("verify", "got here")

    os.symlink("got here/ledger", "link")
    report = opledger("verify", "link/", "--json").json
    assert report | {"ignored": []} == clean
    assert len(report["ignored"]) == len(LITTER) * len(list(os.walk("ledger")))


def test_ops_cannot_hide_under_the_name_of_litter(run):
    segment = Path("ledger", layout.segment(run, 0, 0))
    shutil.copy(segment, segment.with_name("Thumbs.db"))
    assert [f["code"] for f in opledger("verify", "--json").json["findings"]] == ["unexpected-file"]


def test_backslashes_from_a_windows_archive_are_named(run):
    os.mkdir("flat")
    Path("flat", layout.opening(run).replace("/", "\\")).touch()
    assert "\\ in their names" in refusal("verify", "flat")


def test_no_symbolic_link_is_followed_wherever_it_is(run):
    parts = [Path(layout.segment(run, 0, 1)), Path(layout.seal(run, 1, 0))]
    parts += [Path(layout.verdict(run, 3)), Path(layout.opening(run))]
    for part in {each for path in parts for each in (path, *path.parents[:-1])}:
        os.rename("ledger" / part, "outside")
        os.symlink(os.path.abspath("outside"), "ledger" / part)
        findings = opledger("verify", "--json").json["findings"]
        assert any(f"{part} is a symbolic link" in finding["message"] for finding in findings)
        os.unlink("ledger" / part)
        os.rename("outside", "ledger" / part)


@pytest.mark.parametrize("top", [layout.RUNS, layout.OPS, layout.TMP])
def test_nothing_is_written_through_a_symbolic_link(folder, top):
    os.mkdir("ledger"), os.mkdir("outside"), Path("weights").write_text("w")
    os.symlink("../outside", f"ledger/{top}")
    assert "symbolic link" in refusal("declare-flops", "weights", 1)
    with pytest.raises(OSError, match="symbolic link"):
        Store("ledger").create(f"{top}/a", b"")
    assert os.listdir("outside") == []
