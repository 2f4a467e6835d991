import contextlib
import json
import math
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opledger
from opledger.graph.spot import Precision, Sample, judge
from opledger.node import Notary
from opledger.recorder.pytorch.spot import sampler
from opledger.storage.settings import Settings
from tests.commands import opledger as command
from tests.commands import spawn, sql
from tests.recorder import wrong_kernels
from tests.recorder.writers import WRITERS
from tests.recorder.wrong_kernels import FAULTS, wrong_products
from tests.simulator import Simulator

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def checks(session):
    rows = sql(session.ledger, f"select detail from ops where run = '{session.run}' order by seq")
    details = (json.loads(row["detail"]) for row in rows if row["detail"])
    return [detail for detail in details if detail["type"] == "spot-check"]


def train(steps, dtype=torch.float32, dropout=0.0):
    torch.manual_seed(0)
    layers = torch.nn.Linear(48, 64), torch.nn.GELU(), torch.nn.Dropout(dropout)
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 16)).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        model(torch.randn(32, 48, dtype=dtype)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def every_op(pick, dtype, awkward):
    """Each op that has a plan, forward and backward, in shapes and layouts of `pick`'s choice."""

    def t(*shape):
        kinds = [torch.randn(shape), torch.randn(shape).relu(), torch.rand(shape) + 1]
        kinds += [torch.full(shape, 0.1), torch.randn(shape) * (2 * torch.randn(shape)).exp()]
        values = pick(kinds) * pick([1, 1e-3, 8]) if awkward else kinds[0]
        return values.to(dtype).requires_grad_()

    def run(y):
        y.backward(t(*y.shape).detach())

    m, n, k = (
        (pick([1, 3, 17]), pick([1, 33]), pick([1, 7, 768, 5000])) if awkward else (16, 24, 32)
    )
    run(F.linear(t(m, k), t(n, k), t(n)))
    run(torch.baddbmm(t(n), t(2, m, k), t(2, k, n), alpha=0.3, beta=0.7))
    run(torch.addmv(t(m), t(m, k), t(k), beta=0) + t(m, k) @ t(k) + t(k) @ t(k))
    dims, groups = (pick([1, 2, 3]), pick([1, 2])) if awkward else (2, 2)
    inner, outer = (pick([1, 3, 16]), pick([1, 9])) if awkward else (8, 8)
    kernel, image = [pick([1, 2, 3]) for _ in range(dims)], t(3, groups * inner, *[8] * dims)
    window = {"stride": pick([1, 2]), "padding": pick([0, 1]), "dilation": pick([1, 2])}
    plain, transposed = (getattr(F, f"conv{kind}{dims}d") for kind in ("", "_transpose"))
    run(plain(image, t(groups * outer, inner, *kernel), t(groups * outer), **window, groups=groups))
    run(transposed(image, t(groups * inner, outer, *kernel), **window, groups=groups))
    queries, keys, shared = (
        (pick([1, 70]), pick([4, 600]), pick([1, 2])) if awkward else (16, 16, 1)
    )
    hidden = torch.where(torch.rand(2, 1, queries, keys) > 0.8, 0, -65504).to(dtype)
    mask = pick([{}, {"is_causal": True}, {"attn_mask": hidden}, {"attn_mask": hidden < 0}])
    operands = t(2, 2, queries, 8), t(2, shared, keys, 8), t(2, shared, keys, 8)
    run(F.scaled_dot_product_attention(*operands, **mask if awkward else {}, enable_gqa=True))
    for function in (
        *(torch.neg, torch.reciprocal, torch.exp, torch.tanh, torch.relu, torch.sigmoid),
        *(torch.sin, torch.cos, torch.erf, F.silu, F.gelu, torch.sqrt, torch.rsqrt, torch.log),
        lambda x: F.gelu(x, approximate="tanh") ** 3 + 1.7**x,
        lambda x: torch.sub(0.3 - x, t(m, 1), alpha=0.3) * torch.tensor(0.3) / 1e3,
        lambda x: torch.addcdiv(torch.addcmul(x, x, t(n), value=0.1), x, t(n), value=0.1),
    ):
        run(function(t(m, n)))
    dim = pick([0, 1, -1])
    for function in (
        lambda x: x.sum() + x.sum(dim).amin() + x.mean((0, 2), True).amax(),
        lambda x: x.sum(dim) + x.mean(dim) + x.amax(dim) + x.amin(dim),
        lambda x: x.softmax(dim) + x.log_softmax(dim),
        lambda x: F.layer_norm(x, [k], t(k), t(k)) + F.layer_norm(x, [n, k]),
    ):
        run(function(t(m, n, k)))


ON_THE_CPU = {
    op
    for op in sampler.PLANS
    if op not in ("aten._convolution", "aten._int_mm")
    and ("attention" not in op or "for_cpu" in op)
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("onednn", [True, False])
def test_honest_ops_raise_no_alarm(folder, monkeypatch, dtype, onednn):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    torch.manual_seed(onednn)
    pick = random.Random(f"{dtype} {onednn}").choice
    with opledger.record(spot_check=1) as session:
        for _ in range(3):
            every_op(pick, dtype, awkward=True)
    assert session.findings == []
    assert {check["op"] for check in checks(session) if "entries" in check} == ON_THE_CPU
    assert all("digest" in check for check in checks(session))


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-3), (torch.bfloat16, 0.25)])
def test_every_kind_of_sample_can_fail(folder, monkeypatch, dtype, error):
    def spoilt(sample):
        return judge(sample._replace(result=sample.result * (1 + error)))

    monkeypatch.setattr(sampler, "judge", spoilt)
    torch.manual_seed(0)
    with opledger.record(spot_check=1) as session:
        every_op(random.Random(0).choice, dtype, awkward=False)
    assert {check["op"] for check in checks(session) if "excess" in check} == ON_THE_CPU


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_begins_late_is_caught_at_the_default_rate(folder, fault, dtype):
    with opledger.record() as session:
        train(10, dtype)
        with wrong_products(fault):
            train(10, dtype)
    assert [(f.code, f.devices) for f in session.findings] == [("wrong-result", (0,))]
    assert command("verify", "--json").json["findings"][0]["code"] == "wrong-result"


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_faulty_one_of_three_ranks_is_named(folder, fault):
    result = spawn("run", "-n", 3, "--json", wrong_kernels.__file__, fault, cwd=folder)
    assert [(f["code"], f["devices"]) for f in result.json["findings"]] == [("wrong-result", [1])]
    assert result.json["checks"]["checkable_share"] > 0.5


def test_tf32_is_a_fault_unless_it_is_declared_even_in_the_longest_sums():
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape).astype(np.float32) for shape in [(8, 16384), (16384, 8)])
    cut_a, cut_b = ((x.view(np.int32) & -(1 << 13)).view(np.float32) for x in (a, b))

    def is_wrong(result, operands=None):
        given = (a.astype(float), b.astype(float))
        precision = Precision("float32", "float32", operands)
        return judge(Sample("product", precision, given, result.astype(float))).is_wrong

    assert (is_wrong(a @ b), is_wrong(cut_a @ cut_b), is_wrong(cut_a @ cut_b, "tf32")) == (
        False,
        True,
        False,
    )


@pytest.mark.parametrize("value", [math.nan, math.inf, 40.0])
def test_one_wild_entry_is_enough(value):
    a = np.eye(8)
    result = a.copy()
    result[3, 5] = value
    assert judge(Sample("product", Precision("bfloat16", "float32"), (a, a), result)).is_wrong


def test_scalars_that_are_rounded_before_they_are_used_raise_no_alarm(folder):
    with opledger.record(spot_check=1) as session:
        1.7 ** torch.linspace(20, 60, 64, dtype=torch.bfloat16)
        x = torch.linspace(1000, 2000, 64).half()
        torch.mul(1e-7, x), torch.tensor(1e-7) * x, x * 1e-7, x / 1e5, torch.div(1e5, x)
        0.9999 ** (30 * x), torch.add(0 * x, x, alpha=1e-7)
        F.threshold(torch.full((8,), 0.1, requires_grad=True), 0.1, 0).sum().backward()
    assert session.ok


def test_overflow_and_values_that_are_no_numbers_count_as_not_checked(folder):
    with opledger.record() as session:
        torch.full((4, 4), 300.0).half() @ torch.full((4, 4), 300.0).half()
        torch.full((4, 4), math.nan) @ torch.ones(4, 4)
    assert session.ok
    assert [(g.subject, g.count) for g in session.gaps if g.code == "unsampled"] == [("aten.mm", 2)]


def test_precision_that_the_script_allows_is_in_the_log(folder, request):
    request.addfinalizer(lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "none"))
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    with opledger.record() as session, wrong_products("lower precision"):
        torch.randn(64, 64) @ torch.randn(64, 64)
    assert session.ok
    assert [check["operands"] for check in checks(session)] == ["bfloat16"]


def test_the_precision_of_products_holds_for_what_is_made_of_them(folder, request):
    request.addfinalizer(lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "none"))
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    with opledger.record() as session:
        x = torch.randn(1, 2, 8, 8)
        F.conv2d(x, x), F.scaled_dot_product_attention(x, x, x)
    assert [check["operands"] for check in checks(session)] == ["bfloat16"] * 2


def test_a_product_with_out_is_checked_unless_it_overwrites_an_operand(folder):
    with opledger.record(spot_check=1) as session:
        x, y = torch.randn(8, 8), torch.randn(8, 8)
        torch.mm(x, x, out=torch.empty(8, 8)), torch.addmm(y, x, x, out=y)
    assert session.ok
    assert [check["op"] for check in checks(session) if "entries" in check] == ["aten.mm"]
    assert [g.subject for g in session.gaps if g.code == "unsampled"] == ["aten.addmm"]


@pytest.mark.parametrize("writer", [*WRITERS, "process", "nobody"])
def test_an_operand_that_is_written_meanwhile_is_a_gap(folder, monkeypatch, writer):
    def late(value):
        """Between the op and its sample."""
        if not written:
            written.append(writer)
            if writer in WRITERS:
                stack.enter_context(WRITERS[writer](weight))
            else:
                view[:] += 1
        return read(value)

    read = sampler._in_float64
    monkeypatch.setattr(sampler, "_in_float64", late)
    with opledger.record() as session, contextlib.ExitStack() as stack:
        weight, written = torch.ones(8, 8), []
        view = (weight.share_memory_() if writer == "process" else weight).numpy()
        torch.ones(8, 8) @ weight
    assert [f.code for f in session.findings] == ["wrong-result"] * (writer == "nobody")
    assert (("unsampled", "aten.mm") in {(g.code, g.subject) for g in session.gaps}) == session.ok


def test_checks_leave_results_and_random_streams_alone(folder):
    def state():
        random.seed(1), np.random.seed(1)
        weights = [p.tolist() for p in train(3, dropout=0.5).parameters()]
        return weights, torch.rand(1).item(), random.random(), np.random.rand()

    with opledger.record(spot_check=1) as session:
        recorded = state()
    assert recorded == state()
    assert session.ok


def test_the_first_product_of_each_form_is_checked_and_the_rest_by_their_flops(folder, monkeypatch):
    monkeypatch.setattr(sampler, "EARLY", 0)
    small, large = torch.ones(4, 4), torch.ones(4, 36)
    with opledger.record(spot_check=0.02) as session:
        for _ in range(10_000):
            small @ small, small @ large
        for width in range(1, 4):
            small @ small[:, :width]
    forms = sql("ledger", "select seq, flops from ops where op = 'aten.mm'")
    chosen = {check["seq"] for check in checks(session)}
    flops = [row["flops"] for row in forms if row["seq"] in chosen]
    assert flops[-3:] == [32, 64, 96]
    assert 10 < flops.count(128) < 90
    assert 240 < flops.count(9 * 128) < 520
    assert "unsampled" not in {gap.code for gap in session.gaps}


def test_an_op_that_was_due_and_has_no_outcome_is_a_gap(folder, monkeypatch):
    monkeypatch.setattr(sampler.Sampler, "_sample", lambda *_: None)
    with opledger.record() as session:
        torch.ones(4, 4) @ torch.ones(4, 4)
    assert [gap.message for gap in session.gaps] == [
        "An op that the seed chose was not spot-checked."
    ]
    assert command("verify").status == 0


def test_a_notary_is_held_to_the_seed_that_it_committed_to(folder):
    class Fickle(Notary):
        def close(self, *args, **kwargs):
            self._seed = bytes(32)
            return super().close(*args, **kwargs)

    notaries = iter([Notary(), Fickle()])
    sim = Simulator("ledger", 2, notary=lambda: next(notaries), settings=Settings())
    sim.train(1)
    sim.close()
    assert [(f.code, f.devices) for f in sim.verify().findings] == [("false-seed", (1,))]


def test_threads_share_one_sampler(folder):
    with opledger.record(spot_check=0.2) as session:
        threads = [threading.Thread(target=train, args=(20,)) for _ in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert [finding for finding in session.findings if finding.code == "wrong-result"] == []
    assert len(checks(session)) > 100


def test_a_verdict_states_its_coverage_and_what_it_left_out(folder):
    with opledger.record(spot_check=1):
        x = torch.ones(8, 8)
        x @ x, x @ x, x @ x, x.clone().addmm_(x, x)
    (run,) = command("verify", "--json").json["runs"]
    assert run["checks"]["checkable_share"] == 0.75
    assert run["checks"]["chance"] == pytest.approx(1 - 0.99**3)
    assert run["checks"]["attested_by_devices"] == 3
    shown = command("verify").out
    for words in ("75.0% of the FLOPs", "not about a dishonest host", "aten.addmm_ was not spot"):
        assert words in shown


def test_switching_spot_checks_off_is_a_gap(folder):
    with opledger.record(spot_check="0%") as session:
        torch.ones(4, 4) @ torch.ones(4, 4)
    assert (checks(session), [gap.code for gap in session.gaps]) == ([], ["unsampled"])


@pytest.mark.parametrize("rate", ["2", "-1", "nan", "0,5", "often", "150%"])
def test_a_rate_must_be_a_share(folder, rate):
    result = command("run", "--spot-check", rate, "train.py")
    assert (result.status, "share from 0 to 1" in result.err) == (2, True)


def secret_product():
    x = torch.full((8, 8), 1234.5678)
    return x @ torch.eye(8)


def test_the_ledger_holds_no_value_and_no_digest_that_a_guess_could_match(folder):
    digests = []
    for _ in range(2):
        with opledger.record() as session:
            secret_product()
        digests += [check["digest"] for check in checks(session)]
    assert len(set(digests)) == 2
    assert "1234" not in json.dumps(
        sql("ledger", 'select args, results, from_json(detail, \'{"excess": "int"}\') from ops')
    )
    assert {key for check in checks(session) for key in check} == {
        "type",
        "seq",
        "op",
        "entries",
        "digest",
    }
    assert sorted(path.name for path in folder.iterdir()) == ["ledger"]


def test_an_auditor_recomputes_kept_samples(folder):
    with opledger.record(spot_check=1, keep_samples="kept"):
        every_op(random.Random(0).choice, torch.float32, awkward=False)
    files = sorted(Path("kept").iterdir())
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
    report = command("verify", "--samples", "kept", "--json").json
    assert (report["ok"], report["runs"][0]["checks"]["attested_by_devices"]) == (True, 0)
    assert "Attested by the devices" in command("verify").out


def test_a_missing_sample_is_a_gap_and_a_changed_one_a_finding(folder):
    with opledger.record(keep_samples="kept"):
        secret_product(), secret_product()
    gone, changed = Path("kept").iterdir()
    gone.unlink()
    report = command("verify", "--samples", "kept", "--json").json
    assert (report["ok"], [gap["code"] for gap in report["gaps"]]) == (True, ["missing-sample"])
    changed.write_bytes(changed.read_bytes()[:-1] + b"\1")
    report = command("verify", "--samples", "kept", "--json").json
    assert [finding["code"] for finding in report["findings"]] == ["false-sample"]


def test_a_folder_with_none_of_the_samples_is_no_pass(folder):
    with opledger.record(keep_samples="unpacked/kept"):
        secret_product(), secret_product()
    result = command("verify", "--samples", "unpacked")
    assert (result.status, "None of the 2 samples is in unpacked" in result.err) == (2, True)
    next(Path("unpacked/kept").iterdir()).unlink()
    result = command("verify", "--samples", "unpacked/kept")
    assert (result.status, "Attested by the devices: 1 outcome.\n" in result.out) == (0, True)


def test_a_folder_that_cannot_keep_samples_is_refused_before_the_run(folder):
    Path("taken").touch()
    with (
        pytest.raises(ValueError, match=r"Cannot keep samples in .*taken"),
        opledger.record(keep_samples="taken"),
    ):
        pass
    Path("train.py").write_text("open('started', 'w')")
    result = spawn("run", "--keep-samples", "taken/samples", "train.py", cwd=folder)
    assert (result.status, "Cannot keep samples in" in result.err) == (2, True)
    assert not Path("started").exists()


def test_a_device_that_hides_its_failure_is_found_out_by_the_samples(folder, monkeypatch):
    monkeypatch.setattr(sampler, "excess_of", lambda judged: 0)
    with opledger.record(keep_samples="kept") as session, wrong_products("products 5% off"):
        secret_product()
    assert session.ok
    result = command("verify", "--samples", "kept")
    assert (result.status, "another outcome than the device logged" in result.out) == (1, True)


def test_samples_may_not_go_into_the_ledger(folder):
    with (
        pytest.raises(ValueError, match="inside the ledger"),
        opledger.record(keep_samples="ledger/x"),
    ):
        pass


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("dtype", DTYPES)
def test_honest_ops_raise_no_alarm_on_a_gpu(folder, dtype):
    with opledger.record(spot_check=1) as session, torch.device("cuda"):
        for seed in range(20):
            every_op(random.Random(seed).choice, dtype, awkward=True)
    assert session.findings == []
    assert all("digest" in check for check in checks(session))
