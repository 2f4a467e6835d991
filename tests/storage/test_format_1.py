"""Two ledgers as version 0.1.0 wrote them. They are never made again, and must always open."""

import json
import shutil
from pathlib import Path
from typing import get_args

import msgpack
import pytest

from opledger.storage.records import Purpose
from opledger.storage.rows import Detail
from tests.commands import opledger, sql

FROZEN = Path(__file__).with_name("format-1")
RUN = ["run", "state", "purpose", "devices", "ops", "audits", "checkpoints", "flops", "root"]
CHECKPOINT = ["checkpoint", "path", "flops", "flops_unclaimed", "flops_ceiling", "parents"]
BY_CATEGORY = "select category, count(*) n, sum(flops) f from ops group by 1 order by 1"


def figures(ledger):
    report = opledger("verify", ledger, "--trust", FROZEN / "key.txt", "--json").json
    return {
        "ok": report["ok"],
        "findings": [[finding["code"], finding["devices"]] for finding in report["findings"]],
        "gaps": [[gap["run"], gap["code"], gap["count"]] for gap in report["gaps"]],
        "runs": [{key: run[key] for key in RUN} for run in report["runs"]],
        "checkpoints": [
            {key: saved[key] for key in CHECKPOINT}
            for saved in opledger("lineage", ledger, "--json").json
        ],
        "ops": sql(ledger, BY_CATEGORY),
    }


@pytest.mark.parametrize(("name", "ok"), [("sound", True), ("faulty", False)])
def test_it_verifies_and_gives_the_same_figures(name, ok):
    expected = json.loads((FROZEN / "figures.json").read_text())[name]
    assert figures(FROZEN / name) == expected
    assert expected["ok"] == ok
    assert {run["state"] for run in expected["runs"]} <= {"complete", "failed"}


def test_it_holds_every_kind_of_record():
    query = "select distinct detail->>'type' as type from ops where detail is not null"
    types = {row["type"] for name in ("sound", "faulty") for row in sql(FROZEN / name, query)}
    assert types == {kind.__struct_config__.tag for kind in get_args(Detail)}
    records = [msgpack.unpackb(file.read_bytes()) for file in FROZEN.rglob("*.msgpack")]
    bodies = [msgpack.unpackb(record["body"]) for record in records]
    assert {body["purpose"] for body in bodies if "purpose" in body} == set(Purpose)
    assert {key for body in bodies for key in body} == {
        key for body in bodies for key, value in body.items() if value
    } | {"waits", "unrecorded"}


@pytest.mark.parametrize("command", ["verify", "status", "lineage", "report", "export"])
def test_a_newer_format_says_to_upgrade(folder, command):
    for file in shutil.copytree(FROZEN / "faulty", folder / "ledger").rglob("*.msgpack"):
        file.write_bytes(msgpack.packb(msgpack.unpackb(file.read_bytes()) | {"format": 2}))
    result = opledger(command)
    assert result.status
    pages = [page.read_text() for page in folder.glob("*.html")]
    assert "Upgrade opledger" in "".join([result.out, result.err, *pages])
