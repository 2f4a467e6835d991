"""The command, and its page in Chromium."""

import base64
import io
import json
import re
from collections import Counter
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from opledger.analysis.report import contents
from opledger.analysis.report.contents import gather
from opledger.analysis.report.page import render
from opledger.analysis.report.tally import DeviceTally, Tally
from opledger.analysis.report.verdict import Basis
from opledger.api import attest_devices, record
from opledger.api.session import notarised
from opledger.attest import local
from opledger.attest.terms import Capacity
from opledger.audit import Charter, verify
from opledger.errors import UsageError
from opledger.storage import layout
from opledger.storage.identity import spell_key, trusted_keys
from opledger.storage.imported import CAVEAT, Format, Imported, Source
from opledger.storage.policy import Policy
from opledger.storage.records import Purpose, pack, public_key, sign
from opledger.storage.robustness import Outcome, Robustness
from opledger.storage.rows import Call, File, Note
from opledger.storage.store import Store
from tests.analysis.report.logs import MS, Row, all_reduce, seal, segment, steps
from tests.commands import opledger
from tests.simulator import Simulator, small_run

MARKUP = "</td></style><script>alert(1)</script><img src=x onerror=alert(2)>\"'&amp;{{7*7}}$x$"


def says(page, selector="body"):
    return " ".join(" ".join(page.locator(selector).all_inner_texts()).split())


def exact(page, selector):
    titles = page.locator(f"{selector} .flops").evaluate_all("all => all.map(each => each.title)")
    return [int(re.sub(r"\D", "", title)) for title in titles]


def certify(weights, method="deeppoly", custom=False):
    outcomes = (Outcome.CERTIFIED, Outcome.CERTIFIED, Outcome.MISCLASSIFIED)
    result = Robustness(weights, (weights,), *[weights] * 3, method, custom, 0.03, None, outcomes)
    charter = Charter(purpose=Purpose.ROBUSTNESS, statement=pack(result))
    with notarised(Store("ledger"), "certify", charter):
        pass


def test_the_page_has_the_verdict_first_and_the_runs_figures(report):
    sim = small_run("ledger", policy=Policy("Budget", max_run_flops=48_480))
    sim_root = sim.history().verdicts[-1].root.hex()
    page = report()
    assert page.locator("main > :first-child h1").inner_text() == "Verified"
    assert "second.pt, depends on 12,110 FLOPs" in says(page, "#largest")
    assert "the operator's own check" in says(page, "#verdict")
    assert "Not checked against a published root" in says(page, "#root")
    assert sim_root in says(page, "#runs")
    # Two ranks, and six steps of a product of 1,000 FLOPs and an update of 10.
    assert exact(page, ".limit") == [12_120, 48_480]
    assert "25.0%" in says(page, ".limit")
    assert "Limit on the run" in page.locator(".cumulative svg").text_content()
    assert exact(page, "[data-phase=optimizer]") == [120]
    assert [exact(page, f"[data-by={by}]") for by in ("op", "dtype", "module")] == [[12_120]] * 3
    assert "all_reduce 12 192 B" in says(page, ".traffic")
    assert "6 of 6 proofs held" in says(page, ".proofs")

    assert "Matches the one given" in says(report("--root", sim_root), "#root")
    page = report("--root", "0" * 64, status=1)
    assert says(page, "h1") == "Not verified: 1 finding"
    assert "Does not match" in says(page, "#root")


def test_anothers_ledger_is_verified_only_with_their_key(report):
    key = Ed25519PrivateKey.generate()
    small_run("ledger", key=key)
    page = report(status=1)
    assert "anyone could have written it" in says(page, "#verdict")
    assert "is said, unverified, to depend" in says(page, "#largest")
    assert page.locator(".family .tag.bad").count() == 2
    page = report("--trust", spell_key(public_key(key)))
    assert "chose to trust" in says(page, "#verdict")
    assert not page.locator(".bad").count()


def test_a_changed_byte_is_the_first_thing_said_and_its_segment_is_not_drawn(report):
    sim = small_run("ledger")
    file = Path("ledger", layout.segment(sim.run, 1, 1))
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    page = report(status=1)
    assert says(page, "h1").startswith("Not verified")
    assert "altered-segment" in says(page, "#findings")
    assert "may be partial or false" in says(page, ".caution")
    assert exact(page, ".tiles") == [12_120 - 3030]
    assert "No audit's proofs were checked" in says(page, ".proofs")


@pytest.mark.parametrize("lost", [layout.opening, lambda run: layout.verdict(run, 1)])
def test_a_run_that_cannot_be_read_still_gets_a_page(folder, lost):
    Path("ledger", lost(small_run("ledger").run)).write_bytes(b"")
    result = opledger("report")
    assert (result.status, result.out[:13]) == (1, "Not verified:")
    assert "malformed" in Path("report.html").read_text()


@pytest.mark.parametrize("absurd", [10**400, -(10**400)], ids=["huge", "negative"])
def test_absurd_figures_under_a_valid_signature_still_get_a_page(folder, absurd):
    sim = Simulator("ledger", 2, policy=Policy(max_checkpoint_flops=10**6))
    sim.save([sim.train(1)[0]])
    verdict = sim.close()
    (saved,) = verdict.conclusion.checkpoints
    spans = {f"{sim.run}/tensor_math": ((0, absurd),)}
    saved = replace(saved, time=absurd, spans=spans, executed={sim.run: absurd}, unclaimed=absurd)
    false = replace(verdict, conclusion=replace(verdict.conclusion, checkpoints=(saved,)))
    Path("ledger", layout.verdict(sim.run, 1)).write_bytes(sign(false, sim.coordinator._key))
    seal("ledger", [steps([10], [all_reduce(range(2), elements=absurd)])] * 2)
    assert opledger("report").status == 1
    assert "<h1>Not verified" in Path("report.html").read_text()


def test_a_live_run_says_what_no_audit_has_covered(report):
    sim = Simulator("ledger", 2)
    weights = sim.train(2)
    sim.audit()
    sim.train(1, weights)
    sim.abandon()
    page = report(status=1)
    assert "The run is incomplete" in says(page, "#verdict")
    assert says(page, ".caution") == "6 of these ops are sealed, but no audit has covered them."


def test_the_rank_that_saved_too_large_a_checkpoint_is_not_blamed(folder):
    sim, keys = small_run("ledger", policy=Policy(max_checkpoint_flops=10)), trusted_keys(())
    found = gather(sim.store, Basis(keys), lambda **more: verify(sim.store, keys, **more))
    assert {finding.devices for finding in found.report.findings} == {(0,)}
    assert found.blamed(found.entries[sim.run]) == []


def test_a_rank_at_fault_is_named_in_the_verdict(report):
    sim = Simulator("ledger", 3)
    for rank in sim.ranks:
        sim.call(rank, all_reduce(sim.ranks, elements=4 + (rank == 1)))
    sim.close()
    page = report(status=1)
    assert says(page, ".lead") == "The checks found 1 problem, and point to rank 1."
    assert says(page, ".timeline h3") == "Timeline Findings name rank 1."
    assert "rank 1" in page.locator(".timeline svg").text_content()
    assert "nothing shows that the devices computed the right numbers" in says(page, ".checks")


@pytest.mark.slow
def test_a_restart_counts_what_was_spent_and_absent_devices_prove_nothing(report):
    earlier = {layout.new_run(): 5000}
    sim = Simulator("ledger", 2, policy=Policy(max_run_flops=10_000), earlier=earlier)
    sim.train(1)
    sim.audit()
    sim.abandon()
    sim.coordinator.start(sim.store, sim.run, None)
    sim.coordinator.audit(None)
    page = report(status=1)
    assert exact(page, ".limit") == [7020, 10_000]
    assert "2 of 4 proofs held when checked again. For 2, the device could not be" in says(page)


def test_spot_checks_are_the_devices_word_unless_their_samples_are_given(report):
    import torch

    with record("ledger", keep_samples="samples"):
        torch.ones(8, 8) @ torch.ones(8, 8)
    text = says(report(), ".checks")
    assert "That is about faults, and not about a dishonest host" in text
    assert "These outcomes are attested by the devices" in text
    text = says(report("--samples", "samples"), ".checks")
    assert "gave the same outcomes" in text
    assert "outcomes are attested" not in text


@pytest.mark.slow
def test_only_the_latest_runs_have_charts_and_the_page_says_so(report):
    runs = [seal("ledger", [[]]) for _ in range(7)]
    page = report(status=1)
    charted = [each.get_attribute("id") for each in page.locator("article").all()]
    assert charted == [f"run-{run}" for run in runs[:1:-1]]
    assert "Only the latest 5 have charts" in says(page, "#runs")
    assert all(run in says(page, "#runs") for run in runs)


def test_the_verifiers_policy_is_applied_and_drawn(report):
    small_run("ledger", policy=Policy("Law", max_checkpoint_flops=10**25))
    Path("strict.toml").write_text('name = "Strict"\nmax_checkpoint_flops = 10000')
    page = report("--policy", "strict.toml", status=1)
    assert "A policy or a declaration was broken" in says(page, "#verdict")
    own, given = page.locator(".limit").all_inner_texts()
    assert "Law, which is off the chart" in own
    assert "<0.1%" in own
    assert "verifier's policy, Strict." in given
    assert "over the limit" in given


def test_the_family_has_parents_unknown_ancestry_and_robustness_beside_its_model(report):
    base = small_run("ledger")
    tuned = Simulator("ledger", 1)
    start = tuned.op(0, [tuned.load(0, base.saves[0]), tuned.load(0, path="downloaded.pt")])
    model = tuned.save([tuned.train(1, {0: start})[0]], "tuned.pt").file
    tuned.close()
    certify(model)
    certify(File("ab" * 32, 8, "other.onnx"), "mine.py", custom=True)
    page = report()
    assert says(page, "h1") == "Verified, with 1 gap"
    assert "downloaded.pt" in says(page, "#gaps")
    row = says(page, f"[data-checkpoint='{tuned.run}/1']")
    assert "from first.pt" in row
    assert "at least 7,060" in row
    assert "2 of 3 inputs certified at radius 0.03, by deeppoly" in row
    assert "other.onnx" in says(page, ".model")
    assert "may be unsound" in says(page, ".model")
    assert not page.get_by_text("not verified").count()

    page = report("--run", tuned.run)
    assert [each.get_attribute("id") for each in page.locator("article").all()] == [
        f"run-{tuned.run}"
    ]
    assert page.locator("[data-checkpoint]").count() == 3
    assert "not verified 2 of 3 inputs" in says(page, ".robust")


@pytest.mark.slow
def test_an_attestation_keeps_what_was_proven_apart_from_what_was_said(report, show):
    with local(workers=1) as endpoints:
        attest_devices(endpoints)
    page = report()
    assert "1 of 1 device passed" in says(page)
    assert "passed, no claim" in says(page, ".attested")
    assert "Says that it is" in says(page, ".attested")

    # The same judgement, as if of 1,024 cards of which one dropped out and one is slow.
    verified = verify(Store("ledger"), trusted_keys())
    judged, card = verified.runs[0].attestation, Capacity(1000, 80 << 30, 3e12)
    devices = [
        replace(
            judged.devices[0], slot=slot, claimed=card, proven=replace(card, tops=600 + slot % 7)
        )
        for slot in range(1024)
    ]
    devices[900] = replace(devices[900], ok=False, proven=None)
    devices[500] = replace(devices[500], proven=replace(card, tops=400))
    runs = [replace(verified.runs[0], attestation=replace(judged, devices=tuple(devices)))]
    many = gather(Store("ledger"), Basis(frozenset()), lambda readers: replace(verified, runs=runs))
    Path("many.html").write_text(render(many))
    page = show(Path("many.html"))
    assert "1,023 of 1,024 devices passed" in says(page)
    assert re.search(r"Bandwidth 900 .* failed no proof 500 .* passed 400 40.0%", says(page))
    assert page.locator(".attested tbody tr").count() == 8
    assert page.locator("figure").evaluate_all(OVERLAPS) == []


@pytest.mark.parametrize("format", list(Format))
def test_an_import_is_labelled_and_has_a_timeline_only_if_its_times_are_real(report, format):
    origin = Imported(format, (Source(0, "rank0.json", "0" * 64, 1),), missing=(2,))
    log = steps([10], [all_reduce(range(2))])
    seal("ledger", [log, log, []], purpose=Purpose.IMPORTED, statement=pack(origin))
    page = report(status=1)
    assert "was imported from another tool's files" in says(page, "#verdict")
    assert f"{CAVEAT} There is no file for rank 2." in says(page, "article")
    assert "imported" in says(page, "#runs .tag")
    assert page.locator(".timeline").count() == origin.timed
    assert not page.locator(".proofs").count()


def test_users_text_stays_text(report):
    sim = Simulator("ledger", 1, policy=Policy(f"policy{MARKUP}", max_run_flops=1))
    loaded = sim.load(0, path=f"source{MARKUP}")
    sim.event(0, Note(f"code{MARKUP}", f"subject{MARKUP}"))
    model = sim.save([sim.op(0, [loaded], 5)], f"path{MARKUP}\u202e\x1b").file
    sim.close()
    certify(model, f"method{MARKUP}")
    call = Call(f"stream{MARKUP}@0,1", f"kind{MARKUP}", "float32", 4, gives=True)
    named = Row(0, 5, f"op{MARKUP}", f"dtype{MARKUP}", f"module{MARKUP}")
    long = Row(0, 5, "W" * 100_000)
    logs = [[named, long, *steps([at], [call])] for at in (10, 90)]
    seal("ledger", logs, script=f"script{MARKUP}")
    Path("ledger", "stray<img src=x>").touch()

    page = report(status=1)
    text = says(page)
    places = "policy source code subject path method stream kind op dtype module script"
    assert [place for place in places.split() if place + MARKUP not in text] == []
    assert f"path{MARKUP}\\u202e\\x1b" in text
    assert "stray<img src=x>" in text
    assert not page.locator("script, img, [onerror]").count()
    for width in (1100, 360):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") == width


LEAST_CONTRAST = """() => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const light = colours => {
        for (pen.fillStyle of ["white", ...colours]) pen.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(v => (v / 255) ** 2.2);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = e => e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : [];
    const ratios = [...document.querySelectorAll("body *")]
        .filter(e => [...e.childNodes].some(n => n.nodeType == 3 && n.data.trim()))
        .map(e => {
            const style = getComputedStyle(e);
            const ink = e instanceof SVGElement ? style.fill : style.color;
            const ratio = light([ink]) / light(behind(e));
            return Math.max(ratio, 1 / ratio);
        });
    return [Math.min(...ratios), light(behind(document.body))];
}"""


def test_all_text_can_be_read_in_light_in_dark_and_on_paper(report):
    small_run("ledger", policy=Policy(max_run_flops=20_000))
    seal("ledger", [steps([at], [all_reduce(range(5))]) for at in (10, 10, 90, 10, 10)])
    page = report(status=1)
    for media, scheme in (("screen", "light"), ("screen", "dark"), ("print", "dark")):
        page.emulate_media(media=media, color_scheme=scheme)
        contrast, lightness = page.evaluate(LEAST_CONTRAST)
        assert contrast >= 4.5
        assert (lightness < 0.1) == ((media, scheme) == ("screen", "dark"))
    assert 2 <= len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 4


@pytest.mark.slow
def test_thousands_of_gaps_are_counted_folded_and_unfolded_for_print(report):
    sim = Simulator("ledger", 1)
    for number in range(2000):
        sim.event(0, Note("unrecorded", f"Thing {number:04}"))
    sim.close()
    page = report()
    assert says(page, "h1") == "Verified, with 2,000 gaps"
    assert "1,997 more of this kind" in says(page, "#gaps")
    assert "Thing 0003" not in says(page, "#gaps")
    page.emulate_media(media="print")
    assert "Thing 0029 is not recorded. And 1,970 more" in says(page, "#gaps")


OVERLAPS = """figures => figures.flatMap(figure => {
    const texts = [...figure.querySelectorAll("text")], frame = figure.getBoundingClientRect();
    const boxes = texts.map(text => text.getBoundingClientRect());
    const meet = (a, b) =>
        a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    return texts.filter((_, at) =>
        boxes.slice(0, at).some(other => meet(other, boxes[at]))
        || boxes[at].left < frame.left - 1 || boxes[at].right > frame.right + 1
        || Math.max(boxes[at].height, boxes[at].width) < 10
    ).map(text => text.textContent);
})"""


def test_one_straggler_stands_out_among_10_000_devices(report, monkeypatch):
    """Segments are shared between devices here. The benchmark reads 10,000 real logs."""
    call, devices = all_reduce(range(10_000)), [DeviceTally(), DeviceTally()]
    for device, at in zip(devices, (10, 90), strict=True):
        device.add(segment(steps([at], [call])))
    many = (devices[rank in (7321, 7322)] for rank in range(10_000))
    copies = (DeviceTally(**vars(each) | {"flops": Counter(each.flops)}) for each in many)
    monkeypatch.setattr(contents, "Tally", lambda _: Tally(copies))
    seal("ledger", [[]])

    page = report(status=1)
    assert "2 ranks keep the others waiting, or have clocks that are ahead" in says(
        page, ".timeline h3"
    )
    assert "Rank 7,321 720 milliseconds 38.1% 9 of 9 calls 0@0-9999" in says(page, ".stragglers")
    assert "rank 7,321" in page.locator(".timeline svg").text_content()
    source = page.locator(".timeline image").get_attribute("xlink:href").partition(",")[2]
    pixels = matplotlib.image.imread(io.BytesIO(base64.b64decode(source)))
    is_orange = (pixels[..., 0] > 0.9) & (pixels[..., 3] > 0.9)
    assert np.flatnonzero(is_orange.any(axis=1)).tolist() == [7321 // 256]
    assert page.locator(".timeline image").bounding_box()["height"] / len(pixels) >= 6
    assert page.locator("figure").evaluate_all(OVERLAPS) == []
    assert page.evaluate("document.documentElement.scrollHeight") < 3200
    assert Path("page.html").stat().st_size < 200_000


def test_json_is_what_verify_says_with_the_file_and_the_stragglers(folder):
    run = seal("ledger", [steps([at], [all_reduce(range(2))]) for at in (10, 90)])
    result = opledger("report", "--json")
    late = {"microseconds": 720 * MS, "late": 9, "calls": 9, "stream": "0@0,1"}
    assert (result.status, json.loads(result.out)) == (
        1,
        opledger("verify", "--json").json
        | {"file": "report.html", "stragglers": [{"run": run, "device": 1, **late}]},
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-o", "."], "Name a regular file"),
        (["-o", "new/"], "Name a regular file"),
        (["-o", "missing/page.html"], "No such file or directory"),
        (["-o", "ledger/runs/page.html"], "among the ledger's own files"),
        (["-o", "link/page.html"], "among the ledger's own files"),
        (["-o", "x" * 300], "too long"),
        (["--root", "abc"], "is not a root"),
        (["--run", "other"], "has no run other"),
        (["missing"], "does not exist"),
    ],
)
def test_bad_usage_names_its_cause_and_writes_nothing(folder, options, cause):
    seal("ledger", [[]])
    Path("link").symlink_to("ledger/ops")
    before = set(folder.rglob("*"))
    result = opledger("report", *options)
    assert (result.status, cause in result.err) == (2, True), result.err
    assert set(folder.rglob("*")) == before


def test_a_ledger_that_is_not_the_one_verified_gets_no_page(folder):
    sim = small_run("ledger")
    verified = sim.verify()
    other = replace(verified, runs=[replace(verified.runs[0], root="0" * 64)])
    with pytest.raises(UsageError, match="changed while it was being read"):
        gather(sim.store, Basis(frozenset()), lambda readers: other)
