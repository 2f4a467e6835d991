import csv
import io
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import opledger
from opledger.analysis.views import VIEWS
from opledger.storage import chain, layout
from opledger.storage.hashing import hash_path
from opledger.storage.identity import spell_key
from opledger.storage.kernels import Kernel
from opledger.storage.medium import UnreachableError
from opledger.storage.records import public_key
from opledger.storage.rows import Call, Load
from opledger.storage.store import Store
from opledger.storage.streams import group_stream
from tests import commands
from tests.simulator import Simulator, small_run

pytestmark = pytest.mark.filterwarnings("ignore::opledger.LedgerWarning")
BIG = (1 << 66) + 1


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    ledger = tmp_path_factory.mktemp("ledger")
    return ledger, [small_run(ledger) for _ in range(2)]


@pytest.fixture
def ledger(two_runs):
    return two_runs[0]


def sql(*args):
    return commands.opledger("sql", *args)


@pytest.mark.parametrize(
    ("where", "logs"),
    [
        ("true", {(0, 0), (0, 1), (1, 0), (1, 1)}),
        ("device = 1", {(0, 1), (1, 1)}),
        ("run = '{1}' and device < 1 and flops >= 0", {(1, 0)}),
        ("device in (1, 5, 9) and run in ('{0}', 'x', 'y')", {(0, 1)}),
        ("device > 1", set()),
    ],
)
def test_filters_on_run_and_device_skip_files(two_runs, monkeypatch, where, logs):
    ledger, runs = two_runs[0], [sim.run for sim in two_runs[1]]
    read, files = Store.read, []
    monkeypatch.setattr(Store, "read", lambda self, path: files.append(path) or read(self, path))
    rows = commands.sql(ledger, f"select distinct run, device from ops where {where.format(*runs)}")
    assert {(runs.index(row["run"]), row["device"]) for row in rows} == logs
    places = (re.search(r"(\d{8}-[^/]+).*device=(\d)", file) for file in files)
    assert {(runs.index(place[1]), int(place[2])) for place in places if place} == logs


def test_filters_that_reach_the_scan_agree_with_those_that_do_not(ledger):
    tests = [
        *("seq > 7", "seq in (1, 4, 9)", "flops = 1000", "flops between 1 and 10", "training"),
        *("op = 'sim.op'", "op in ('all_reduce', 'device', 'run')", "op > 'p'", "op like 'sim%'"),
        *("phase <> 'other'", "detail is null", "detail is not null", "detail like '%save%'"),
        *("flops > 1e2", "flops > 9.5", "flops in (5, 10, 99)", "not imported", "run > '1'"),
        *("device = 0", "device <> 0", "time > '2020-01-01'", "len(inputs) = 2", "module = ''"),
    ]
    rng, opened = random.Random(0), opledger.open(ledger)
    opened.sql("create table copied as from ops")
    for _ in range(40):
        where = rng.choice([" and ", " or "]).join(rng.sample(tests, rng.randint(1, 3)))
        query = f"select {rng.choice(['count(*)', 'seq', 'op, run'])} from %s where "
        scanned, copied = (
            opened.sql(f"{query % view}{where} order by all") for view in ("ops", "copied")
        )
        assert scanned == copied, where


def test_figures_past_64_bits_are_exact_in_every_format(ledger, folder):
    query = f"select sum(n) s, {{'in': [sum(n)]}} t from (select {BIG} n)"
    for name in ("a.json", "a.csv", "a.PARQUET"):
        assert sql(ledger, query, "-o", name).status == 0
    expected = [{"s": BIG, "t": {"in": [BIG]}}]
    assert json.loads((folder / "a.json").read_text()) == commands.sql(ledger, query) == expected
    assert pyarrow.parquet.read_table("a.PARQUET").to_pylist() == expected
    assert opledger.open(ledger).sql(query).to_pylist() == expected
    text = f'"s","t"\n{BIG},"{{""in"":[{BIG}]}}"\n'
    assert (folder / "a.csv").read_text() == sql(ledger, query, "--csv").out == text


def test_views_can_be_written_in_every_format(ledger, folder):
    opened = opledger.open(ledger)
    for view in ("ops", "checkpoints", "gaps"):
        table = opened.table(view)
        assert sql(ledger, f"from {view}", "-o", "a.parquet").status == 0
        assert pyarrow.parquet.read_table("a.parquet").to_pylist() == table.to_pylist()
        assert len(commands.sql(ledger, f"from {view}")) == len(table)
        header, *rows = csv.reader(io.StringIO(sql(ledger, f"from {view}", "--csv").out))
        assert (header, len(rows)) == (table.column_names, len(table))


def test_a_result_of_many_batches_is_whole(ledger):
    query, numbers = "select nullif(range, 7) n from range(40000)", [*range(40000)]
    numbers[7] = None
    assert [row["n"] for row in commands.sql(ledger, query)] == numbers
    rows = csv.DictReader(io.StringIO(sql(ledger, query, "--csv").out))
    assert [int(row["n"]) if row["n"] else None for row in rows] == numbers
    assert len(sql(ledger, query).out.splitlines()) == 40001


def test_json_is_always_json(ledger):
    query = """select 'nan'::double a, ['-inf'::float] a, 'NaN "Infinity"' a_1, null "it's ""\\",
        timestamp '2027-01-02 03:04:05' t, timestamptz '2027-01-02 03:04:05+01' z"""
    assert json.loads(sql(ledger, query, "--json").out, parse_constant=pytest.fail) == [
        {
            "a": None,
            "a_2": [None],
            "a_1": 'NaN "Infinity"',
            "it's \"\\": None,
            "t": "2027-01-02T03:04:05.000000Z",
            "z": "2027-01-02T02:04:05.000000Z",
        }
    ]


def test_no_text_in_a_csv_is_a_formula_wherever_a_spreadsheet_splits_it(folder):
    paths = ["=1+1", "+A1", "-A1", "@A1", "\t=A1", " =A1", "\uff1dA1", "a;=A1", "a\n=A1", 'a;"=A1']
    paths += ["a,=A1", 'a","=A1', "a-b.pt"]
    sim = Simulator("ledger", 1)
    for path in paths:
        sim.save([sim.op(0)], path)
    sim.close()
    text = sql("ledger", 'select -number n, path "=A1" from checkpoints', "--csv").out
    header, *rows = csv.reader(io.StringIO(text))
    assert header == ["n", "'=A1"]
    assert [(int(n), path.replace("'", "")) for n, path in rows] == [
        (-number, path) for number, path in enumerate(paths, 1)
    ]
    assert rows[-1][1] == "a-b.pt"
    for delimiter in ",;\t":
        for row in csv.reader(io.StringIO(text), delimiter=delimiter):
            assert not [c for c in row if re.match(r"\s*[-=+@\uff1d]A?1", c) and c != row[0]]
    assert not re.search(r"\n=", text)


def test_a_failed_query_leaves_an_earlier_file_as_it_was(ledger, folder):
    for name in ("a.csv", "a.parquet"):
        (folder / name).write_text("earlier")
        result = sql(ledger, "select op::int from ops", "-o", name)
        assert (result.status, "Could not convert" in result.err) == (2, True)
        assert (folder / name).read_text() == "earlier"
    assert len(os.listdir()) == 2


def test_bad_options_are_refused_with_the_cause(ledger, folder):
    for args, cause in [
        (["from ops", "-o", "a.xlsx"], "must end in one of .parquet"),
        (["from ops", "-o", ledger / "ops/a.csv"], "among the ledger's own files"),
        (["from ops", "-o", "nowhere/a.csv"], "Cannot write nowhere/a.csv"),
        (["from ops", "--csv", "--json"], "only one of"),
        (["from ops", "--trust", "key.pem"], "only checked with --verify"),
        (["", "--json"], "no result"),
        (["selec 1"], "The views are ops, calls"),
    ]:
        result = sql(ledger, *args)
        assert (result.status, result.out) == (2, "")
        assert cause in result.err
    assert not os.listdir()


def test_both_interfaces_say_when_a_ledger_is_not_verified(ledger, recwarn):
    query = "select distinct verified from runs"
    plain, checked = sql(ledger, query, "--json"), sql(ledger, query, "--json", "--verify")
    assert (plain.json, "Not verified" in plain.err) == ([{"verified": False}], True)
    assert (checked.json, checked.err) == ([{"verified": True}], "")
    assert opledger.open(ledger, verify=True).verified
    assert not [each for each in recwarn if each.category is opledger.LedgerWarning]
    with pytest.warns(opledger.LedgerWarning, match="Not verified"):
        assert "2 runs, not verified" in repr(opledger.open(ledger))


def test_verifying_gives_no_answer_under_an_untrusted_key(folder):
    small_run("ledger", key=(key := Ed25519PrivateKey.generate()))
    result = sql("ledger", "from runs", "--verify")
    assert (result.status, result.out, "untrusted-key" in result.err) == (1, "", True)
    with pytest.raises(opledger.LedgerError, match="not a trusted key"):
        opledger.open(verify=True)
    assert opledger.open(verify=True, trust=spell_key(public_key(key))).verified


def test_open_gives_checkpoints_verdicts_and_a_connection(two_runs):
    ledger, (_, sim) = two_runs
    with opledger.open(ledger, run=sim.run) as opened:
        assert [(c.path, c.flops) for c in opened.checkpoints] == [
            ("first.pt", 6050),
            ("second.pt", 12110),
        ]
        assert [verdict.closing for verdict in opened.verdicts] == [False, False, True]
        count = opened.connection.cursor().sql("select count(*) from ops").fetchall()
        assert count == [(sum(map(len, sim.ops)),)]
        rows = opened.sql("select max(number) n from calls where device = ?", [1])
        assert (rows.to_pylist(), opened.findings) == ([{"n": 6}], [])


def test_a_file_that_changes_after_opening_is_never_read_as_sealed(folder):
    sim, query = small_run("ledger"), "select count(*) n from ops"
    strict, partial = opledger.open(), opledger.open(partial=True)
    whole = strict.sql(query)["n"][0].as_py()
    first, second = (folder / "ledger" / layout.segment(sim.run, 0, index) for index in (0, 1))
    second.write_bytes(first.read_bytes())
    with pytest.raises(opledger.LedgerError, match=r"00000001\.arrow"):
        strict.sql(query)
    with pytest.raises(Exception, match=r"00000001\.arrow"):
        strict.connection.sql(query).fetchall()
    assert partial.sql(query)["n"][0].as_py() == whole - 10
    assert [finding.code for finding in partial.damage] == ["altered-segment"]
    assert strict.sql(f"{query} where device = 1")["n"][0].as_py() == len(sim.ops[1])


def test_an_audited_segment_with_wild_indices_is_a_finding_and_no_crash(folder, monkeypatch):
    honest, encode, decode = {}, chain.encode_segment, chain.decode_segment

    def dishonest(*args):
        batch = pa.ipc.open_file(data := encode(*args)).get_batch(0)
        wild = np.full(len(batch), 1 << 30, np.int32)
        ops = pa.DictionaryArray.from_arrays(wild, batch["op"].dictionary, safe=False)
        with pa.ipc.new_file(sink := io.BytesIO(), batch.schema) as writer:
            writer.write_batch(batch.set_column(batch.schema.get_field_index("op"), "op", ops))
        honest[sink.getvalue()] = data
        return sink.getvalue()

    with monkeypatch.context() as patch:
        patch.setattr(chain, "encode_segment", dishonest)
        patch.setattr(chain, "decode_segment", lambda data, *args: decode(honest[data], *args))
        small_run("ledger")
    for query in ("select op from ops", "select seq from ops where op = 'sim.op'"):
        result = sql("ledger", query, "--json")
        assert (result.status, result.json, "[malformed]" in result.err) == (1, [], True)


def test_an_outage_is_no_damage(ledger, monkeypatch):
    def unreachable(*args):
        raise UnreachableError("The store does not answer.")

    monkeypatch.setattr(chain, "sealed_data", unreachable)
    result = sql(ledger, "select count(*) from ops")
    assert (result.status, result.out, result.err) == (2, "", "Error: The store does not answer.\n")


def test_one_run_has_the_figures_that_were_declared_in_another(folder):
    (folder / "base.bin").write_bytes(b"weights")
    sim = Simulator("ledger", 1)
    sim.save([sim.op(0, [sim.event(0, Load("base.bin", hash_path("base.bin")))], 7)])
    sim.close()
    opledger.declare_flops("base.bin", 1000)
    result = sql("ledger", "select flops from checkpoints", "--run", sim.run, "--json")
    assert result.json == [{"flops": 1007}]


def test_kernels_are_listed_once_for_each_device(folder):
    sim = Simulator("ledger", 1)
    for kernel in [Kernel("", "", "", None), *[Kernel("ab", "gemm", "nvrtc", None)] * 2]:
        sim.op(0, category="movement", name="opledger.kernel", detail=kernel)
    sim.close()
    assert commands.sql("ledger", "select digest, name, loader, matrix from kernels") == [
        {"digest": "ab", "name": "gemm", "loader": "nvrtc", "matrix": None}
    ]


def test_sql_and_lineage_import_neither_ray_nor_torch(ledger):
    for args, absent in [
        (["sql", ledger, "from ops limit 1"], {"ray", "torch", "scipy"}),
        (["lineage", ledger], {"ray", "torch", "scipy", "duckdb"}),
    ]:
        command = [sys.executable, "-X", "importtime", "-m", "opledger", *args]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = set(re.findall(r"\| +(\w+)", done.stderr))
        assert ("pyarrow" in imported, imported & absent) == (True, set())


def test_the_docs_list_the_views_and_their_example_runs(folder, capsys):
    page = Path(__file__).parents[2].joinpath("docs/analysis.md").read_text()
    small_run("ledger")
    rows = re.findall(r"^\| `(\w+)` \|.*\| (`.*`) \|$", page.split("### Views")[1], re.MULTILINE)
    opened = opledger.open()
    assert {view: [*re.findall(r"\w+", columns), "imported"] for view, columns in rows} == {
        view: opened.table(view).column_names for view in VIEWS
    }
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], {})
    assert capsys.readouterr().out.startswith("second.pt 12110 ")


def test_the_ledger_may_be_left_out_and_the_query_may_not(folder):
    sim = Simulator("ledger", 1)
    sim.call(0, Call(group_stream("0", [0]), "barrier"))
    sim.close()
    assert json.loads(sql("select elements from calls", "--json").out) == [{"elements": 0}]
    assert (said := sql("ledger")).status == 2
    assert "Give a query" in said.err
