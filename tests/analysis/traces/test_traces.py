"""Execution traces that are damaged, partial or at odds with each other."""

import gzip
import io
import json
import random
import re
import tarfile

import pytest

from opledger.analysis.traces.sealing import import_files
from opledger.errors import UsageError
from opledger.storage.store import Store
from tests.analysis.traces.made import Trace, tensor
from tests.commands import sql


def products(count):
    trace = Trace()
    for _ in range(count):
        trace.mm()
    return trace


@pytest.mark.parametrize("packed", [False, True])
def test_a_trace_cut_anywhere_gives_the_nodes_that_are_whole(packed, load, tmp_path, monkeypatch):
    monkeypatch.setattr("opledger.analysis.traces.files.CHUNK", 700)
    text, file = products(12).text(), tmp_path / "trace.json"
    ends = [at for at in range(len(text)) if text.startswith(b",\n{", at)]
    for cut in [
        ends[3],
        ends[3] + 1,
        len(text) - 1,
        *random.Random(0).sample(range(90, ends[-1]), 5),
    ]:
        # Stored without compression, after a header of 15 bytes.
        file.write_bytes(gzip.compress(text, 0)[: 15 + cut] if packed else text[:cut])
        found = load(file)
        assert found["flops"] == 16 * sum(end <= cut for end in ends), cut
        assert found["faults"] == [("incomplete", [0])]


def test_a_damaged_node_is_reported_and_the_others_count(load, tmp_path):
    trace = products(5)
    trace.nodes[1]["inputs"]["shapes"] = [[-2, "x"], None]
    trace.nodes[2]["attrs"] = []
    (file := tmp_path / "trace.json").write_bytes(trace.text().replace(b'"id": 50,', b'"id": 50;'))
    found = load(file)
    assert (found["flops"], found["sources"][0]["unreadable"]) == (2 * 16, 3)
    assert found["faults"] == [("incomplete", [0])]


def test_a_scalar_that_is_not_finite_loses_no_op(load, tmp_path):
    trace, add = Trace(), "aten::add.Scalar(Tensor self, Scalar other) -> Tensor"
    for number in ("-inf", "NaN"):
        trace.node(add, [tensor(1, 3), (f"({number})", [], "Double")], [tensor(2, 3)])
    (file := tmp_path / "t.json").write_bytes(re.sub(rb'"\((\S+)\)"', rb"\1", trace.text()))
    found = load(file)
    assert (found["flops"], found["faults"]) == (6, [])


def test_no_changed_value_crashes_an_import(tmp_path):
    trace, rng = Trace({"1": [0]}), random.Random(1)
    trace.mm()
    trace.all_reduce(4, "1")
    odd = [None, -1, 2**70, 1.5, "", "\ud800", "Tensor(", [], [[]], {}, [2**62, 2**62], True]
    for number in range(40):
        document = json.loads(trace.text())
        place, key = document["nodes"], rng.randrange(4)
        while isinstance(place[key], list | dict) and place[key] and rng.random() < 0.9:
            place = place[key]
            key = rng.choice(list(place) if isinstance(place, dict) else range(len(place)))
        place[key] = rng.choice(odd)
        (file := tmp_path / "trace.json").write_text(json.dumps(document))
        try:
            run = import_files([file], Store(tmp_path / str(number)))
        except UsageError:
            continue
        assert run.closed


def test_an_op_reads_the_latest_writer_of_its_memory(load, tmp_path, monkeypatch):
    monkeypatch.setattr("opledger.analysis.traces.reading.ROWS", 2)
    trace, fill = Trace(), "aten::fill_.Scalar(Tensor(a!) self, Scalar value) -> Tensor(a!)"
    trace.mm(1, 2, 3)
    trace.node(fill, [tensor(3, 2, offset=2), (0, [], "Int")], [tensor(3, 2, offset=2)])
    trace.mm(3, 2, 4)
    trace.node("aten::empty.memory_format(int[] size) -> Tensor", [], [tensor(3, 2, 2)])
    trace.mm(3, 4, 5)
    rows = sql(
        load(trace.save(tmp_path / "t.json"))["ledger"], "select inputs from ops order by seq"
    )
    assert [row["inputs"] for row in rows] == [[], [], [1, 100_001], [200_001]]


def test_an_op_with_no_formula_is_a_gap_and_what_it_ran_counts(load, tmp_path):
    trace = products(1)
    trace.node("mylib::fused(Tensor x) -> Tensor", [tensor(1, 2)], [tensor(4, 2)], id=11)
    trace.node("Torch-Compiled Region: 0/0")
    found = load(trace.save(tmp_path / "t.json"))
    assert (found["flops"], found["gap"]["opaque-op", "mylib.fused"]) == (16, 1)
    assert found["gap"]["unrecorded", "What a compiled region ran in its own kernels"] == 1


def test_a_composite_op_that_ran_as_one_kernel_counts(load, tmp_path):
    trace = Trace()
    trace.node(
        "aten::_fused_rms_norm(Tensor input) -> Tensor", [tensor(1, 3, 5)], [tensor(2, 3, 5)]
    )
    assert load(trace.save(tmp_path / "t.json"))["flops_by_category"]["reduction"] == 15


def job(folder, calls, groups=None):
    """`calls` has for each rank the arguments of its all-reduces."""
    folder.mkdir()
    for rank, own in enumerate(calls):
        trace = Trace(
            None if groups is None else {k: v for k, v in groups.items() if rank in v}, len(calls)
        )
        for call in own:
            trace.all_reduce(*call)
        trace.save(folder / f"et_{rank}.json")
    return folder


def test_calls_are_compared_within_their_groups(load, tmp_path):
    calls = [[(4 + rank % 2, str(1 + rank % 2), rank // 2), (9, "0", rank)] for rank in range(6)]
    groups = {"1": [0, 2, 4], "2": [1, 3, 5]}
    assert load(job(tmp_path / "good", calls, groups))["faults"] == []
    calls[3][0] = (4, "2", 1)
    assert load(job(tmp_path / "bad", calls, groups))["faults"] == [("call-mismatch", [3])]


def test_a_rank_that_skips_a_call_is_named(load, tmp_path):
    calls = [[(4,), (4,)], [(4,)], [(4,), (4,)]]
    assert load(job(tmp_path / "job", calls, {}))["faults"] == [("unmatched-call", [1])]


def test_traces_that_began_at_different_calls_are_lined_up(load, tmp_path):
    calls = [[(n, "0", rank, n) for n in range(3 + rank, 8 + rank)] for rank in range(2)]
    found = load(job(tmp_path / "job", calls, {}))
    assert (found["faults"], found["gap"]["uncompared-call", "collective"]) == ([], 2)


@pytest.mark.parametrize("groups", [None, {"1": [0, 1], "2": [2]}])
def test_calls_in_unknown_groups_are_a_gap_and_no_finding(groups, load, tmp_path):
    found = load(job(tmp_path / "job", [[(4,)], [(4,)], [(5,)]], groups))
    assert (found["faults"], found["gap"]["uncompared-call", "collective"]) == ([], 3)


def test_an_empty_file_is_a_rank_that_crashed(load, tmp_path):
    folder = job(tmp_path / "job", [[(4,)]] * 3, {})
    (folder / "et_1.json").write_bytes(b"")
    assert load(folder)["faults"] == [("incomplete", [1])]


def test_a_rank_in_a_name_may_be_followed_by_a_time(load, tmp_path):
    folder = job(tmp_path / "job", [[(4,)], [(5,)], [(4,)]], {})
    for rank in range(3):
        (folder / f"et_{rank}.json").rename(folder / f"rank-{rank}.17000009.json")
    assert load(folder)["faults"] == [("call-mismatch", [1])]


@pytest.mark.parametrize("name", ["lora_rank16.json", "svd-rank-4.json", "step_1.json"])
def test_a_lone_process_is_rank_0_whatever_its_name_counts(name, load, tmp_path):
    found = load(products(1).save(tmp_path / name))
    assert (found["devices"], found["faults"]) == (1, [])


def test_a_lone_file_that_is_named_for_its_rank_lacks_the_others(load, tmp_path):
    assert load(products(1).save(tmp_path / "rank2.json"))["faults"] == [("incomplete", [0, 1])]


@pytest.mark.parametrize("name", ["step_{}.json", "gpt-Epoch{}.json", "lora_rank{}.json"])
def test_steps_and_settings_are_not_taken_for_ranks(name, load, refusal, tmp_path):
    folder = job(tmp_path / "job", [[(4,)], [(5,)], [(4,)]], {})
    files = [folder / name.format(number) for number in range(3)]
    for rank, file in enumerate(files):
        (folder / f"et_{rank}.json").rename(file)
    assert "not as ranks" in refusal(folder)
    for rank, file in enumerate(files):
        file.rename(folder / f"et_{rank}_{name.format((rank + 1) % 3)}")
    assert load(folder)["faults"] == [("call-mismatch", [1])]


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def fail(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("opledger.storage.folder.Folder.create", fail)
    monkeypatch.setattr(Store, "prepare", lambda store: None)
    with pytest.raises(UsageError, match="No space left"):
        import_files([products(1).save(tmp_path / "t.json")], Store(tmp_path / "ledger"))


def archive():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("trace.json"))
    return data.getvalue()


GOOD = products(2).text()
REFUSED = {
    "is empty": b"",
    "is neither": b"step,loss\n1,0.5\n",
    "is an archive": archive(),
    "profiler's timeline": b'{"schemaVersion": 1, "traceEvents": []}',
    "UTF-16": GOOD.decode().encode("utf-16"),
    "has schema 2.1.1": GOOD.replace(b"1.1.1", b"2.1.1"),
    "names no schema": b'{"nodes": []}',
    "damaged gzip": gzip.compress(GOOD)[:-8] + bytes(8),
    "ranks, and the limit is": Trace({}, 10**12).text(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_no_trace_is_refused_with_the_reason(message, refusal, tmp_path):
    (file := tmp_path / "rank0.json").write_bytes(REFUSED[message])
    assert message in refusal(file)


def test_files_that_are_not_one_job_are_refused(refusal, tmp_path):
    folder = job(tmp_path / "job", [[(4, "0", 0)], [(4, "0", 0)]], {})
    assert "both from rank 0" in refusal(folder)
    assert "Nothing tells which rank" in refusal(Trace({}, 4).save(tmp_path / "trace.json"))
    (tmp_path / "dump").write_bytes(b"\x80\x02}.")
    assert "each kind by itself" in refusal(folder, tmp_path / "dump")
    assert "No such file" in refusal(tmp_path / "absent")
