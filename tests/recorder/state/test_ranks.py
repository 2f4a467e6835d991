"""Snapshots and traffic on three real gloo ranks."""

import pytest

from tests.commands import opledger, spawn
from tests.recorder.state import planted

slow = pytest.mark.slow


@pytest.mark.parametrize("fault", planted.EXPECTED)
@pytest.mark.parametrize(
    ("start", "steps"), [(3, 5), *(pytest.param(at, 20, marks=slow) for at in (0, 1, 11, 19))]
)
def test_a_planted_fault_is_caught_and_its_device_named(ranks, fault, start, steps):
    ran = ranks("plant", fault, start, steps)
    assert {devices for code, devices in ran.findings if code == planted.EXPECTED[fault]} == {(1,)}


@slow
@pytest.mark.parametrize("fault", [*planted.EXPECTED, "none"])
def test_a_planted_fault_fails_a_run_and_its_verification(folder, fault):
    environment = planted.environment(folder)
    ran = spawn("run", "-n", 3, planted.__file__, fault, cwd=folder, env=environment)
    findings = opledger("verify", "--json").json["findings"]
    assert (ran.status, bool(findings)) == (int(fault != "none"), fault != "none"), ran.err
    named = {tuple(f["devices"]) for f in findings if f["code"] == planted.EXPECTED[fault]}
    assert named == ({(1,)} if findings else set())


def test_an_honest_run_compares_every_step_and_every_call(ranks):
    ran = ranks("plant", None, 0, 5)
    assert (ran.findings, ran.gaps) == (set(), {})
    assert ran.figures["replica_comparisons"] == 5 + 1
    assert ran.figures["calls_compared"] == ran.figures["calls"] > 5


@pytest.mark.parametrize(
    "scenario",
    [
        "buffers_and_ignored_parameters",
        pytest.param("tied_weights_and_bucket_views", marks=slow),
        "foreach_on_an_unwaited_result",
        "uneven_inputs",
        "zero",
        "saves_at_different_steps",
        "closures_and_numpy_readers",
        "sharpness_aware",
        "own_weights_after_ddp",
        "rescaled_rows_and_aliased_outputs",
    ],
)
def test_honest_training_raises_no_alarm(ranks, scenario):
    ran = ranks(scenario)
    assert (ran.findings, ran.gaps) == (set(), {}), ran.messages
    assert ran.figures["replica_comparisons"] >= 3


@pytest.mark.parametrize(
    ("scenario", "compared"),
    [
        ("coalesced_messages", 3 * 2),
        ("messages_whose_tags_nccl_ignores", 3 * 2),
        ("calls_chained_in_place_on_a_device", 0),
        ("results_that_a_device_has_ready_early", 2),
    ],
)
def test_calls_that_behave_as_nccls_do_raise_no_alarm(ranks, scenario, compared):
    ran = ranks(scenario)
    assert ran.findings == set(), ran.messages
    assert ran.figures["calls_compared"] == compared


@slow
def test_communication_hooks_raise_no_alarm_and_their_calls_are_compared(ranks):
    ran = ranks("workload", "ddp_hooks")
    assert (ran.findings, ran.gaps) == (set(), {})
    assert ran.figures["calls_compared"] == ran.figures["calls"]


@pytest.mark.parametrize(
    "how", ["no_sync", *(pytest.param(h, marks=slow) for h in ("hook", "unwrapped"))]
)
def test_replicas_whose_gradients_are_not_averaged_are_a_gap(ranks, how):
    ran = ranks("steps_of_their_own", how)
    assert ran.findings == set()
    assert list(ran.gaps) == ["The replicas on ranks 0-2, whose gradients may not be averaged,"]


@pytest.mark.parametrize(
    "scenario",
    ["drift_under_a_hook_of_the_scripts", pytest.param("drift_late_in_a_run", marks=slow)],
)
def test_a_replica_that_has_drifted_is_named(ranks, scenario):
    assert ranks(scenario).findings == {("replica-drift", (1,))}


@pytest.mark.parametrize("drift", [False, True])
def test_only_a_replicated_placement_is_compared(ranks, drift):
    ran = ranks("placements", drift)
    assert ran.findings == ({("replica-drift", (2,))} if drift else set())
    assert ran.figures["replica_comparisons"] == 4


def test_every_kind_of_call_is_compared(ranks):
    ran = ranks("calls", [])
    assert ran.findings == set(), ran.messages
    assert ran.figures["calls_compared"] == ran.figures["calls"] == 10


@pytest.mark.parametrize(
    ("name", "sent", "received", "named"),
    [
        ("all_reduce", True, False, (0, 1)),
        ("functional", True, True, (1,)),
        ("broadcast_root", True, False, (1,)),
        ("all_to_all", False, True, (1,)),
        pytest.param("gather", True, False, (1,), marks=slow),
        pytest.param("scatter", False, True, (1,), marks=slow),
        pytest.param("all_gather", True, True, (1,), marks=slow),
        pytest.param("from_anyone", True, False, (0, 1), marks=slow),
    ],
)
def test_a_corrupt_link_names_its_device_or_else_its_two_ends(ranks, name, sent, received, named):
    assert ranks("calls", [name], sent, received).findings == {("corrupt-message", named)}


def test_declared_calls_explain_the_bytes_on_the_sockets(ranks):
    ran = ranks("bulk_calls")
    assert (ran.findings, ran.gaps) == (set(), {})
    explained = ran.figures["bytes_that_calls_explain"]
    assert 0.7 * explained < ran.figures["tcp_bytes_sent"] < explained


@pytest.mark.parametrize(
    ("scenario", "who", "size"),
    [("hidden_all_reduce", "ranks 0-2", 16 << 20), ("side_channel", "rank 1", 4 << 20)],
)
def test_traffic_that_no_op_explains_is_a_gap(ranks, scenario, who, size):
    expected = {f"{way} over TCP by {who}": size for way in ("sent", "received")}
    assert ranks(scenario).gaps == pytest.approx(expected, rel=0.05)


@slow
def test_ranks_that_save_to_one_path_raise_no_alarm(ranks):
    assert ranks("one_path").findings == set()
