import os
import pty
import shutil
import subprocess

import pytest

from opledger.storage import layout
from tests.commands import OPLEDGER, opledger, sql
from tests.simulator import Simulator, small_run

LABEL = 'a "b" \\ [red]c[/]\n\x1b[2J<script>.pt'


@pytest.fixture
def sim(folder):
    return small_run("ledger")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["verify", "nowhere"], "nowhere does not exist"),
        (["verify", "ledger/ops"], "holds no runs"),
        (["verify", "gs://bucket/ledger"], "this URL is neither"),
        (["verify", "--root", "abc"], "64 hexadecimal digits"),
        (["verify", "--trust", "missing.pem"], "not a public key"),
        (["verify", "--run", "7"], "has no run 7"),
        (["lineage", "ledger", "third.pt"], "no checkpoint third.pt"),
        (["sql", "ledger", "select * from opz"], "opz"),
        (["sql", "ledger", "select op::int from ops"], "Could not convert"),
        (["run", "missing.py"], "missing.py does not exist"),
    ],
)
def test_bad_usage_exits_with_2_and_names_the_cause(sim, args, cause):
    result = opledger(*args)
    assert (result.status, result.out) == (2, "")
    assert cause in result.err


def test_lineage_lists_each_checkpoint(sim):
    shown = opledger("lineage", "--json").json
    assert [
        (c["path"], c["flops"], c["flops_unclaimed"], c["flops_ceiling"], c["parents"])
        for c in shown
    ] == [
        ("first.pt", 6050, 0, 6060, []),
        ("second.pt", 12110, 0, 12120, []),
    ]
    assert shown[0]["flops_by_category"] == {"tensor_math": 6000, "elementwise": 50, "reduction": 0}


def test_a_named_checkpoint_comes_first_and_then_its_ancestors(sim):
    child = Simulator("ledger", 1)
    child.save([child.load(0, sim.saves[0])], "out/child.pt", content=b"weights")
    child.close()
    with open("renamed.bin", "wb") as file:
        file.write(b"weights")
    for args in (
        ["ledger", "out/child.pt"],
        ["child.pt"],
        ["1", "--run", child.run],
        ["renamed.bin"],
        [f"{child.run}/1"],
    ):
        assert [c["path"] for c in opledger("lineage", *args, "--json").json] == [
            "out/child.pt",
            "first.pt",
        ]


def test_a_file_is_not_given_the_figures_of_another_with_its_name(sim, folder):
    (folder / "first.pt").write_bytes(b"something else")
    result = opledger("lineage", "ledger", "first.pt")
    assert result.status == 2
    assert "has changed since it was saved" in result.err


def test_the_sql_views_agree_with_the_run(sim):
    assert sql("ledger", "select category, sum(flops) as f from ops group by 1 order by 1") == [
        {"category": "communication", "f": 0},
        {"category": "elementwise", "f": 120},
        {"category": "movement", "f": 0},
        {"category": "tensor_math", "f": 12000},
    ]
    edges = sql(
        "ledger",
        """select b.seq as reader, a.seq as writer from ops a join ops b using (device)
        where device = 1 and list_has_any(a.outputs, b.inputs)""",
    )
    assert {(e["reader"], e["writer"]) for e in edges} == {
        (op.seq, parent.seq)
        for op in sim.ops[1]
        for parent in op.parents
        if parent.rank == 1 and parent != op
    }
    assert sql(
        "ledger", "select device, max(number) n, max(kind) k from calls group by 1 order by 1"
    ) == [{"device": device, "n": 6, "k": "all_reduce"} for device in (0, 1)]
    assert sql("ledger", "select max(flops) f from checkpoints") == [{"f": 12110}]
    assert sql("ledger", "select list(closing order by number) c from audits") == [
        {"c": [False, False, True]}
    ]
    assert sql("ledger", "select run, devices, ok from runs") == [
        {"run": sim.run, "devices": 2, "ok": True}
    ]
    assert sql("ledger", "from findings") == sql("ledger", "from gaps") == []


def test_sql_sums_past_64_bits_are_exact(folder):
    sim = Simulator("ledger", 2)
    sim.train(8, flops=(1 << 62) + 1)
    sim.close()
    query = "select sum(flops) as total from ops where category = 'tensor_math'"
    assert sql("ledger", query) == [{"total": (1 << 66) + 16}]
    assert opledger("sql", "ledger", query).out.split() == ["total", str((1 << 66) + 16)]


def test_sql_and_lineage_do_not_answer_from_altered_files(sim, folder):
    segments = [folder / "ledger" / layout.segment(sim.run, 0, index) for index in (0, 1)]
    shutil.copy(*segments)
    (folder / "ledger" / layout.verdict(sim.run, 2)).write_bytes(b"")
    result = opledger("sql", "ledger", "select count(*) n from ops where device = 0", "--json")
    assert (result.status, result.json) == (1, [{"n": 11}])
    assert "00000001.arrow" in result.err
    result = opledger("lineage", "--json")
    assert (result.status, [c["path"] for c in result.json]) == (1, ["first.pt"])


def test_a_ledger_that_was_moved_to_an_odd_path_still_reads(sim, folder):
    moved = shutil.move("ledger", folder / "run=é [1] 50% *")
    assert opledger("verify", moved).status == 0
    assert sql(moved, "select distinct run from ops") == [{"run": sim.run}]


def on_a_terminal(*args):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*OPLEDGER, *args], stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    )
    os.close(theirs)
    chunks = []
    with pytest.raises(OSError, match="Input/output"):  # noqa: PT012
        while True:
            chunks.append(os.read(ours, 4096))
    os.close(ours)
    assert process.wait() == 0
    return b"".join(chunks).decode()


def test_a_users_text_stays_text(folder):
    sim = Simulator("ledger", 1)
    sim.save([sim.op(0)], LABEL)
    sim.close()
    assert opledger("lineage", "--json").json[0]["path"] == LABEL
    assert sql("ledger", "select path from checkpoints") == [{"path": LABEL}]
    escaped = 'a "b" \\ [red]c[/]\\n\\x1b[2J<script>.pt'
    piped, styled = opledger("lineage").out, on_a_terminal("lineage")
    assert escaped in piped
    assert piped.isascii()
    assert "\x1b" not in piped
    assert escaped in styled
    assert "\x1b[1m" in styled
