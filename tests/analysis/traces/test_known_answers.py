"""Traces and dumps of real GPU jobs, whose answers were computed without opledger."""

import gzip
import json
import shutil

import pytest
from blake3 import blake3

from opledger.audit import History
from opledger.storage.store import Store
from tests.commands import opledger, sql
from tests.graph.networks import shared

RESNET, DDP = 2_332_711_452_672, {"broadcast": 6, "all_reduce": 15}
TRACES = {
    # FLOPs and calls on each rank, the ranks that have files, and those that have none.
    "dlrm_8rank_1.0.1": (60_487_168, {"all_to_all": 5, "all_reduce": 3}, range(8), []),
    "resnet_1gpu_1.1.1.json.gz": (RESNET, DDP, [0], []),
    "resnet_2gpu_rank1_1.1.0.json.gz": (RESNET, DDP, [1], [0]),
    "linear_1.0.1.json.gz": (66_571_993_088, {}, [0], []),
    "allgather_1.0.2.json.gz": (0, {"all_gather": 10}, [0], [1]),
    "pt2_triton_1.1.1.json.gz": (256, {}, [0], []),
    "simple_add_1.0.1.json.gz": (0, {}, [0], []),
}
STALLS = {"gpu_error_1st": [12, 14], "gpu_error_2nd": [9, 14], "lock_gil_1st": [9, 14]}


def trace(name):
    return shared(f"execution_traces/{name}")


def dumps(job, without=()):
    return [shared(f"flight_recorder/{job}/_dump_{r}") for r in range(16) if r not in without]


@pytest.mark.parametrize("name", TRACES)
def test_a_trace_has_its_known_flops_and_calls(name, load):
    flops, calls, ranks, missing = TRACES[name]
    found = load(trace(name))
    assert found["missing"] == missing
    assert found["faults"] == [("incomplete", missing)] * bool(missing)
    assert not any(code == "uncompared-call" for code, _ in found["gap"])
    query = "select device, sum(flops * (category = 'tensor_math')::int) n from ops group by 1"
    assert {r["device"]: r["n"] for r in sql(found["ledger"], query)} == dict.fromkeys(ranks, flops)
    made = sql(found["ledger"], "select device, kind, count(*) n from calls group by all")
    expected = {(rank, kind): count for rank in ranks for kind, count in calls.items()}
    assert {(row["device"], row["kind"]): row["n"] for row in made} == expected


def test_triton_kernels_are_opaque(load):
    gaps = load(trace("pt2_triton_1.1.1.json.gz"))["gap"]
    opaque = {subject: count for (code, subject), count in gaps.items() if code == "opaque-op"}
    assert opaque == {"triton.triton_poi_fused_add_cos_neg_sin_0": 2}


@pytest.mark.parametrize("job", STALLS)
def test_a_stall_is_blamed_on_the_ranks_where_the_fault_was_injected(job, load):
    assert load(*dumps(job))["faults"] == [("stalled", STALLS[job])]


@pytest.mark.parametrize("job", STALLS)
@pytest.mark.parametrize("lost", [0, 8, 13])
def test_a_waiting_rank_is_not_blamed_for_a_lost_dump(job, lost, load):
    found = load(*dumps(job, [lost]))
    assert found["faults"] == [("stalled", STALLS[job]), ("incomplete", [])]
    assert f"no file for rank {lost}." in found["findings"][1]["message"]


@pytest.mark.parametrize("job", STALLS)
def test_ranks_that_died_without_a_dump_are_blamed(job, load):
    assert load(*dumps(job, STALLS[job]))["faults"] == [
        ("stalled", STALLS[job]),
        ("incomplete", []),
    ]


def test_a_blame_on_few_dumps_says_that_the_cause_may_be_elsewhere(load):
    stall = load(dumps("lock_gil_1st")[3])["findings"][0]
    assert "may lie further back: ranks 0-2,4-10,12-15" in stall["message"]


def test_an_import_is_labelled_and_claims_no_proof(load):
    file = trace("linear_1.0.1.json.gz")
    found = load(file)
    assert found["sources"][0]["digest"] == blake3(file.read_bytes()).hexdigest()
    assert found["gap"] == {("imported", "execution traces"): 1, ("unproven-gpu", ""): 1}
    (verdict,) = History(Store(found["ledger"])).read([found["run"]]).runs[found["run"]].verdicts
    assert (verdict.proofs, verdict.occasion.challenged) == ((), False)
    assert not any(verdict.conclusion.checks.values())
    for command in (["verify"], ["status"], ["sql", "select 1"]):
        result = opledger(command[0], found["ledger"], *command[1:])
        assert "imported" in (result.out + result.err).lower(), command


def test_a_policy_applies_to_an_import(load, tmp_path):
    (policy := tmp_path / "policy.toml").write_text("inference_only = true")
    found = load(trace("dlrm_8rank_1.0.1"), "--policy", policy)
    assert {tuple(devices) for _, devices in found["faults"]} == {tuple(range(8))}


def test_a_rank_whose_call_differs_is_named(load, tmp_path):
    folder = shutil.copytree(
        trace("dlrm_8rank_1.0.1"), tmp_path / "job", copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    text = gzip.decompress((folder / "rank5.json.gz").read_bytes())
    (folder / "rank5.json.gz").write_bytes(text.replace(b"[394241]", b"[394240]"))
    assert load(folder)["faults"] == [("call-mismatch", [5])]


def test_ranks_come_from_the_records_if_the_names_hold_none(load, tmp_path):
    for rank, pid in ((6, 41077), (2, 41078)):
        shutil.copyfile(trace(f"dlrm_8rank_1.0.1/rank{rank}.json.gz"), tmp_path / f"et_{pid}.gz")
    found = load(*tmp_path.glob("et_*"))
    assert [(s["rank"], s["name"]) for s in found["sources"]] == [
        (2, "et_41078.gz"),
        (6, "et_41077.gz"),
    ]
    assert found["faults"] == [("incomplete", [0, 1, 3, 4, 5, 7])]


SAVED_AGAIN = {
    "minified": lambda d: json.dumps(d, separators=(",", ":")).encode(),
    "with sorted keys": lambda d: json.dumps(d, indent=1, sort_keys=True).encode(),
    "in order of id": lambda d: json.dumps(
        d | {"nodes": sorted(d["nodes"], key=lambda node: node["id"])}
    ).encode(),
    "on Windows": lambda d: json.dumps(d, indent=1).replace("\n", "\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("how", SAVED_AGAIN)
@pytest.mark.parametrize("name", ["linear_1.0.1.json.gz", "allgather_1.0.2.json.gz"])
def test_a_trace_that_a_tool_saved_again_gives_the_same(name, how, load, tmp_path, monkeypatch):
    clean = load(trace(name))
    monkeypatch.setattr("opledger.analysis.traces.files.CHUNK", 5000)
    document = json.loads(gzip.decompress(trace(name).read_bytes()))
    (file := tmp_path / "trace é.JSON").write_bytes(SAVED_AGAIN[how](document))
    found = load(file)
    assert all(found[key] == clean[key] for key in ("ops", "flops_by_category", "faults", "gap"))
