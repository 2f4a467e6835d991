"""Who is blamed for a stall, and what a dump may hold."""

import os
import pickle
import random

import pytest

from opledger.analysis.traces.plain import load_plain
from tests.analysis.traces.made import save_dumps
from tests.commands import opledger

GROUPS = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3], "3": [1, 2]}
DONE, OPEN = ("0", "all_reduce", True), ("0", "all_reduce", False)


def waits(group, name="all_reduce"):
    return group, name, False


CASES = {
    "a job that is well": ([[DONE]] * 4, []),
    "one rank never came": ([[DONE, OPEN]] * 3 + [[DONE]], [("stalled", [3])]),
    "most ranks never came": ([[DONE, OPEN]] + [[DONE]] * 3, [("stalled", [1, 2, 3])]),
    "a chain of waits": (
        [[DONE, waits("1")], [DONE, waits("3")], [DONE, waits("2")], [DONE]],
        [("stalled", [3])],
    ),
    "a wait behind a call that all have queued": (
        [[waits("1"), OPEN], [waits("3"), waits("1")], [waits("2"), waits("3")], []],
        [("stalled", [3])],
    ),
    "one rank never finished": ([[DONE, OPEN]] * 3 + [[OPEN, OPEN]], [("stalled", [3])]),
    "a root that ran ahead is no sign of a fault": (
        [
            [DONE, ("1", "broadcast", True), OPEN],
            [DONE, waits("3"), waits("1", "broadcast")],
            [DONE],
            [DONE, OPEN],
        ],
        [("stalled", [2])],
    ),
    "sizes differ": ([[OPEN]] * 3 + [[(*OPEN, 5)]], [("call-mismatch", [3])]),
    "kinds differ": ([[waits("0", "broadcast")]] + [[OPEN]] * 3, [("call-mismatch", [0])]),
    "all are in the call": ([[DONE, OPEN]] * 4, [("stalled", [0, 1, 2, 3])]),
    "two orders": (
        [[OPEN, waits("1")], [waits("1"), OPEN], [OPEN], [OPEN]],
        [("deadlock", [0, 1])],
    ),
    "a message never sent": (
        [[DONE, waits("0", "recv 0<-2")], [DONE], [DONE], [DONE]],
        [("stalled", [2])],
    ),
    "both receive first": (
        [[DONE], [DONE], [DONE, waits("2", "recv 0<-1")], [DONE, waits("2", "recv 1<-0")]],
        [("deadlock", [2, 3])],
    ),
    "the rank at fault left no dump": (
        [[OPEN], [OPEN], None, [OPEN]],
        [("stalled", [2]), ("incomplete", [])],
    ),
    "a dump is missing from a job that is well": (
        [[DONE], None, [DONE], [DONE]],
        [("incomplete", [1])],
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("first", [0, 5000])
def test_the_ranks_at_fault_are_named_and_not_those_that_wait(case, first, load, tmp_path):
    calls, faults = CASES[case]
    assert load(save_dumps(tmp_path / "job", GROUPS, calls, first))["faults"] == faults


@pytest.mark.parametrize("seed", range(8))
def test_a_rank_that_stops_in_a_random_schedule_is_the_one_named(seed, load, tmp_path):
    """Hosts queue calls ahead, and a call finishes when it is the oldest on all its members."""
    rng = random.Random(seed)
    groups = {str(n): sorted(rng.sample(range(6), rng.randint(2, 4))) for n in range(1, 6)}
    groups["0"] = list(range(6))
    schedule = [*rng.choices(list(groups), k=30), "0"]
    culprit, stop = rng.randrange(6), rng.randrange(1, 25)
    calls, blocked, room = [[] for _ in range(6)], set(), [rng.randint(1, 4) for _ in range(6)]
    for step, group in enumerate(["0", *schedule]):
        stopped = {culprit} if step >= stop else set()
        is_done = (blocked | stopped).isdisjoint(groups[group])
        for rank in set(groups[group]) - stopped:
            if room[rank]:
                calls[rank].append((group, "all_reduce", is_done))
                room[rank] -= not is_done
                blocked |= set() if is_done else {rank}
    assert load(save_dumps(tmp_path / "job", groups, calls))["faults"] == [("stalled", [culprit])]


def edit(file, change):
    change(dump := pickle.loads(file.read_bytes()))
    file.write_bytes(pickle.dumps(dump))


def backdate(dump, seconds):
    for entry in dump["entries"]:
        entry["time_created_ns"] -= seconds * 10**9
        entry.setdefault("timeout_ms", 600_000)


STALE = {
    # Rank 2's calls, and how many seconds before the others it made them.
    "an earlier moment": ([DONE], 0),
    "an earlier moment, in a call": ([DONE, OPEN], 0),
    "before the first call": ([], 0),
    "a job that came further": ([DONE] * 9, 100),
    "a job that hung in the same call": ([DONE] * 3 + [OPEN], 700),
    "a job in which this rank stalled": ([DONE] * 3, 700),
}


@pytest.mark.parametrize("case", STALE)
def test_a_dump_from_another_job_or_moment_is_named_and_its_rank_is_not(case, refusal, tmp_path):
    (own, age), waiting = STALE[case], [DONE] * 3 + [OPEN]
    own = own or [("2", "all_reduce", True)]
    folder = save_dumps(tmp_path / "job", GROUPS, [waiting, waiting[:3], own, waiting])
    edit(folder / "nccl_trace_rank_2", lambda dump: backdate(dump, age))
    assert f"older than the rest: {folder}/nccl_trace_rank_2." in refusal(folder)


def test_on_gloo_an_old_dump_is_named_though_it_shares_no_call_with_the_rest(refusal, tmp_path):
    def as_gloo(dump):
        backdate(dump, 0)
        for entry in dump["entries"]:
            entry.update(profiling_name="gloo:all_reduce", retired=True)

    folder = save_dumps(tmp_path / "job", {"0": [0, 1]}, [[DONE] * 9, [DONE] * 3])
    for file in folder.iterdir():
        edit(file, as_gloo)
    edit(folder / "nccl_trace_rank_0", lambda dump: dump.update(entries=dump["entries"][6:]))
    edit(folder / "nccl_trace_rank_1", lambda dump: backdate(dump, 700))
    assert f"older than the rest: {folder}/nccl_trace_rank_1." in refusal(folder)


def test_a_dump_from_a_job_with_other_groups_is_refused(refusal, tmp_path):
    folder = save_dumps(tmp_path / "job", {"0": [0, 1, 2]}, [[DONE]] * 3)
    save_dumps(folder, {"0": [0, 1]}, [[DONE]] * 2)
    assert "list other members for group 0" in refusal(folder)


def test_a_slow_rank_and_a_call_that_was_aborted_make_no_dump_stale(load, tmp_path):
    def wait_long_and_time_out(dump):
        backdate(dump, 500)
        last = dump["entries"][-1]
        last["time_discovered_completed_ns"] = last["time_created_ns"] + 601 * 10**9

    folder = save_dumps(tmp_path / "job", {"0": [0, 1]}, [[DONE, DONE], [DONE]])
    edit(folder / "nccl_trace_rank_0", wait_long_and_time_out)
    assert load(folder)["faults"] == [("stalled", [1])]


def test_dumps_whose_buffers_begin_at_different_calls_are_lined_up(load, tmp_path):
    folder = save_dumps(tmp_path / "job", GROUPS, [[(*DONE, size) for size in range(5)]] * 4)
    edit(folder / "nccl_trace_rank_2", lambda dump: dump.update(entries=dump["entries"][2:]))
    found = load(folder)
    assert (found["faults"], found["gap"]["uncompared-call", "collective"]) == ([], 6)


def test_a_batch_of_messages_has_finished_when_its_last_entry_has(load, tmp_path):
    batch = [waits("1", "send 0->1"), waits("1", "recv 0<-1"), ("1", "coalesced", True)]
    other = [waits("1", "recv 1<-0"), waits("1", "send 1->0"), ("1", "coalesced", True)]
    folder = save_dumps(tmp_path / "job", {"1": [0, 1]}, [batch, other])
    for file in folder.iterdir():
        edit(file, lambda dump: [e.update(is_p2p=True, p2p_seq_id=1) for e in dump["entries"]])
    found = load(folder)
    assert (found["faults"], found["ops"]) == ([], 4)


def test_on_gloo_a_call_that_timed_out_looks_finished(load, tmp_path):
    calls = [[DONE, waits("1")], [DONE, waits("3")], [DONE], [DONE]]
    folder, gloo = save_dumps(tmp_path / "job", GROUPS, calls), "gloo:all_reduce"
    for file in folder.iterdir():
        edit(file, lambda d: [e.update(profiling_name=gloo, retired=True) for e in d["entries"]])
    assert load(folder)["faults"] == [("stalled", [2])]


UNLISTED = {
    "a member never came to a group's first call": ([[DONE, waits("1")], [DONE]], [1]),
    "a member left no dump": ([[DONE, waits("1")], None, [DONE, OPEN]], [1]),
    "a member's dump is lost, and another rank is idle": (
        [[DONE, ("1", "barrier", True), waits("1")], None, [DONE]],
        [1],
    ),
    "the highest rank left no dump": ([[DONE, OPEN]] * 2, []),
}


@pytest.mark.parametrize("case", UNLISTED)
def test_on_gloo_a_group_may_have_members_that_no_dump_shows(case, load, tmp_path):
    def as_gloo(dump):
        dump["pg_config"] = {"": {"ranks": "[]"}}
        for entry in dump["entries"]:
            name, is_done = entry["process_group"][0], entry.pop("state") == "completed"
            entry["process_group"] = name, "default_pg" if name == "0" else "undefined"
            entry.update(profiling_name="gloo:all_reduce", retired=is_done)

    calls, culprits = UNLISTED[case]
    for file in save_dumps(tmp_path / "job", {}, calls).iterdir():
        edit(file, as_gloo)
    faults = load(tmp_path / "job")["faults"]
    assert [devices for code, devices in faults if code != "incomplete"] == [culprits]


@pytest.mark.parametrize(("size", "faults"), [(4, []), (5, [("call-mismatch", [3])])])
def test_nccl_lists_what_a_scatter_receives_as_its_input(size, faults, load, tmp_path):
    calls = [[("0", "scatter", True, each)] for each in (4, 4, 4, size)]
    for file in save_dumps(tmp_path / "job", GROUPS, calls).iterdir():
        sizes, dtypes = ([[4]] * 4, ["Float"] * 4) if file.name[-1] == "0" else ([[0]], ["Float"])
        edit(file, lambda d: d["entries"][0].update(output_sizes=sizes, output_dtypes=dtypes))  # noqa: B023
    assert load(tmp_path / "job")["faults"] == faults


@pytest.mark.parametrize(("finished", "culprit"), [(1, 1), (2, 0)])
def test_counters_place_a_rank_whose_dump_lists_no_call(finished, culprit, load, tmp_path):
    folder = save_dumps(tmp_path / "job", {"0": [0, 1], "12": [1], "7": [1]}, [[DONE, OPEN], []])
    counts = {"0": finished, "3": 99, "4": 99}
    status = {k: {"last_completed_collective": count} for k, count in counts.items()}
    edit(folder / "nccl_trace_rank_1", lambda dump: dump.update(pg_status=status))
    assert load(folder)["faults"] == [("stalled", [culprit])]


def test_verify_does_not_call_a_stalled_job_complete(load, tmp_path):
    found = load(save_dumps(tmp_path / "job", GROUPS, [[DONE, OPEN]] * 3 + [[DONE]]))
    shown = opledger("verify", found["ledger"]).out
    assert "imported, with 1 finding" in shown
    assert "complete" not in shown
    assert "--run" not in shown


def test_a_dump_that_is_cut_off_is_said_to_be(load, tmp_path):
    folder = save_dumps(tmp_path / "job", GROUPS, [[DONE, OPEN]] * 3 + [[DONE]])
    file = folder / "nccl_trace_rank_1"
    file.write_bytes(file.read_bytes()[:200])
    found = load(folder)
    assert found["faults"] == [("stalled", [3]), ("incomplete", [])]
    assert "stops before its end on rank 1" in found["findings"][1]["message"]


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_that_names_a_class_is_refused_and_does_not_run(protocol, refusal, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (file := tmp_path / "dump_0").write_bytes(pickle.dumps({"entries": [Payload()]}, protocol))
    assert "asks for posix.mkdir" in refusal(file)
    assert not (tmp_path / "ran").exists()


def test_a_small_pickle_cannot_take_much_memory_or_the_stack():
    assert load_plain(b"\x80\x02]r\xff\xff\xff\x7f.") == []
    with pytest.raises(ValueError, match="unhashable"):
        load_plain(b"\x80\x02})" + b"\x85" * 1000 + b"Ns.")


def test_what_is_no_dump_is_refused_with_the_reason(refusal, tmp_path):
    (file := tmp_path / "dump_0").write_bytes(pickle.dumps({"weights": [1.0]}))
    assert "not a Flight Recorder dump" in refusal(file)
    assert "TORCH_FR_BUFFER_SIZE" in refusal(save_dumps(tmp_path / "empty", GROUPS, [[]] * 4))
    folder = save_dumps(tmp_path / "job", GROUPS, [[DONE]])

    def repeat(dump):
        dump["entries"][0]["input_sizes"] *= 5000
        dump["entries"] *= 5000

    edit(folder / "nccl_trace_rank_0", repeat)
    assert "repeats its own parts" in refusal(folder)
