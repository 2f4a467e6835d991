"""What every kind of store promises, and what S3 adds. In one file, they share one server."""

import itertools
import os
import pickle
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from pyarrow import fs

from opledger import record
from opledger.audit import verify
from opledger.audit.parents import read_parents
from opledger.errors import DamageError, UsageError
from opledger.graph.builder import Builder
from opledger.graph.executor import Executor
from opledger.storage import layout
from opledger.storage.bucket import Bucket
from opledger.storage.identity import trusted_keys
from opledger.storage.limits import LIMITS
from opledger.storage.medium import UnreachableError
from opledger.storage.shelf import Shelf
from opledger.storage.store import Store
from tests.analysis.traces.made import Trace
from tests.commands import OPLEDGER, opledger, script, sql
from tests.graph.networks import Onnx
from tests.s3 import BUCKET, SECRET
from tests.simulator import Simulator, small_run


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path):
    if request.param == "folder":
        return str(tmp_path / "a ledger é+%41")
    return request.getfixturevalue("s3").ledger() + "/a ledger é+%41"


@pytest.mark.parametrize("spooled", [False, True], ids=["direct", "spooled"])
def test_the_contract(location, spooled):
    store = Store(location).spooled() if spooled else Store(location)
    run = layout.new_run()
    assert (store.runs(), store.names("runs"), store.files("ops")) == ([], [], [])
    store.prepare()
    assert store.files(layout.TMP) == []

    files = {layout.opening(run): b"", layout.segment(run, 10, 0): random.randbytes(70_000)}
    files |= {layout.seal(run, 1, n): b"%d" % n for n in (0, 1, 4)} | {"runs/a.gz": b"plain"}
    for path, data in files.items():
        store.create(path, data)
        assert store.read(path) == data
    store.flush()

    for reader in (store, pickle.loads(pickle.dumps(store)), Store.existing(store.location)):
        assert reader.each(reader.read, files) == list(files.values())
        assert reader.runs() == reader.select(run) == [run]
        assert reader.names(layout.records(run)) == ["opening.msgpack", "seals"]
        assert reader.files("ops") + reader.files("runs") == sorted(files)
        assert reader.count(layout.seals(run, 1)) == 5
        assert reader.count(layout.seals(run, 10)) == 0
        assert reader.names(layout.opening(run)) == []
        for absent in (layout.seal(run, 1, 2), "runs/a.gz/b", "nothing"):
            with pytest.raises(DamageError, match="is missing"):
                reader.read(absent)

    for outside in ("../x", "/x", "runs/../../x", "runs//x", "runs/\0"):
        with pytest.raises(DamageError, match="no path inside"):
            store.read(outside)
        with pytest.raises(OSError, match="no path inside"):
            store.create(outside, b"")
    with pytest.raises(OSError, match="past the limit"):
        store.create(layout.seal(run, 1, 2), bytes(LIMITS.seal_bytes + 1))
    with pytest.raises(OSError, match="past the limit"):
        store.create(layout.seal(run, 1, LIMITS.entries), b"")

    def replace():
        store.create(layout.seal(run, 1, 0), b"other")
        store.flush()

    with pytest.raises((FileExistsError, UsageError), match=r"File exists|has another file"):
        replace()
    assert Store(location).read(layout.seal(run, 1, 0)) == b"0"


def test_several_jobs_write_one_ledger_at_once_and_build_on_each_other(location):
    first = Simulator(location, 1)
    saved = first.save([first.op(0, flops=7)])
    first.close()

    def job(number):
        Store(location).prepare()
        sim = Simulator(location, 2)
        sim.save([sim.op(0, [sim.load(0, saved)], flops=number)])
        sim.audit()
        sim.close()
        return sim.history().checkpoints()[0].lineage.total

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(job, range(1, 5))) == [8, 9, 10, 11]
    report = verify(Store(location), trusted_keys())
    assert (report.findings, report.ignored, len(report.runs)) == ([], [], 5)


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@bucket/x",
        "s3://bucket/x?secret_key=hunter2",
        "s3:/bucket/x",
        "s3://",
        "s3://bucket/../x",
        "gs://bucket/x",
        "file:///tmp/x",
    ],
)
def test_a_url_that_is_no_ledger_is_refused_and_not_repeated(url):
    with pytest.raises(UsageError, match="s3://BUCKET/PREFIX") as refusal:
        Store(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ("endpoint_override=", "endpoint_override in the ledger's URL is empty"),
        ("endpoint_override=:9000", "must be http"),
        ("endpoint_override=key:hunter2@127.0.0.1:9", "must be http"),
        ("endpoint_override=127.0.0.1:9&scheme=ftp", "must be http"),
    ],
)
def test_an_endpoint_that_is_empty_or_holds_a_key_is_refused(options, problem):
    with pytest.raises(UsageError, match=problem) as refusal:
        Store(f"s3://bucket/x?{options}")
    assert "hunter2" not in str(refusal.value)


def test_a_shelf_gives_back_the_right_bytes_or_none_and_stays_within_its_room(tmp_path):
    rng, shelf, held = random.Random(0), Shelf(1000, tmp_path), {}
    for _ in range(3000):
        path = str(rng.randrange(40))
        held[path] = rng.randbytes(rng.choice([0, 1, 100, 250, rng.randrange(250)]))
        shelf.put(path, held[path])
        kept = {path: data for path in held if (data := shelf.get(path)) is not None}
        assert path in kept
        assert kept.items() <= held.items()
        assert sum(map(len, kept.values())) <= 1000
    assert list(tmp_path.iterdir()) == []


def until(condition):
    while not condition():
        time.sleep(0.02)


def download(s3, ledger, folder):
    for file in s3.direct.get_file_info(fs.FileSelector(ledger[5:], recursive=True)):
        if file.is_file:
            target = Path(folder, Path(file.path).relative_to(ledger[5:]))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(s3.direct.open_input_file(file.path).read())


def test_each_command_says_of_s3_what_it_says_of_a_folder(s3, folder):
    ledger = s3.ledger()
    first, run = small_run(ledger).run, small_run(ledger).run
    Path("weights").write_text("w")
    assert opledger("declare-flops", "weights", 7, "--ledger", ledger).status == 0
    download(s3, ledger, "copy")
    for command, *words in (
        ["verify"],
        ["status"],
        ["lineage"],
        ["lineage", "weights"],
        ["explain", f"{run}/2"],
        ["diff", first, run],
        ["sql", "select run, sum(flops) from ops group by 1 order by 1"],
        ["recover"],
    ):
        remote, local = (opledger(command, at, *words, "--json") for at in (f"{ledger}/", "copy"))
        assert (remote.status, remote.json) == (0, local.json), command
    for command in ("report", "export"):
        assert opledger(command, ledger, "--run", run, "-o", command).status == 0
    assert opledger("certificate", "issue", "weights", "--ledger", ledger, "-o", "c").status == 0
    assert opledger("verify", "copy", "--parents", ledger).status == 0
    assert [saved.run for saved in read_parents([ledger], trusted_keys())].count(run) == 2
    fs.copy_files("c", f"{ledger[5:]}.json", destination_filesystem=s3.direct)
    assert [saved.flops for saved in read_parents([f"{ledger}.json"], trusted_keys())] == [7]
    assert "Cannot read" in opledger("certificate", "check", f"{ledger}x.json", "weights").err
    assert sorted(os.listdir()) == ["c", "copy", "export", "report", "weights"]

    store, segment = Store(ledger), layout.segment(run, 1, 0)
    assert verify(store, trusted_keys()).ok
    with s3.direct.open_output_stream(f"{ledger[5:]}/{segment}") as file:
        file.write(Path("copy", segment).read_bytes()[::-1])
    s3.direct.delete_file(f"{ledger[5:]}/{layout.seal(run, 0, 1)}")
    assert [f.code for f in verify(store, trusted_keys()).findings] == [
        "missing",
        "altered-segment",
    ]


def test_statements_are_signed_into_s3(s3, folder):
    ledger, m = s3.ledger(), Onnx(x=("N", 2))
    m.save("m.onnx", m("MatMul", "x", m.constant(np.eye(2, dtype=np.float32))))
    np.save("x.npy", np.float32([[1, 0]]))
    np.save("y.npy", [0])
    Path("traces").mkdir()
    (trace := Trace()).mm()
    trace.save(Path("traces/rank0.json"))
    for words in (
        ["attest", "-n", 1],
        ["certify", "m.onnx", "--inputs", "x.npy", "--labels", "y.npy", "--eps", 0.1],
        ["import", "traces"],
    ):
        assert opledger(*words, "--ledger", ledger).status == 0, words
    report = opledger("verify", ledger, "--json").json
    purposes = {run["purpose"] for run in report["runs"]}
    assert (report["ok"], purposes) == (True, {"attestation", "robustness", "imported"})
    assert sql(ledger, "select certified from robustness") == [{"certified": 1}]


def test_a_run_on_s3_gives_a_declaration_that_holds_the_next(s3, folder):
    ledger, b = s3.ledger(), Builder()
    model = b.model(b.input("x", (4, 8)) @ b.weight("w", np.ones((8, 8), "f")))

    def run(**options):
        with record(ledger, **options) as session:
            Executor(*model)(x=np.ones((4, 8), "f"))
        return session

    run()
    declared = opledger("declare", ledger, "-o", "step.graph", "--json")
    assert (declared.status, declared.json["flops"]) == (0, 2 * 4 * 8 * 8)
    assert run(declaration="step.graph").ok


def test_a_url_can_name_the_endpoint_and_a_store_carries_no_key(s3, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    store = Store(f"{s3.ledger()}?endpoint_override={s3.endpoint[7:]}&scheme=http")
    store.prepare()
    assert SECRET.encode() not in pickle.dumps(store)


PROFILES = """
[default]
endpoint_url = http://127.0.0.1:1  # a comment
[profile aws]
region = eu-west-1
[profile  lab]
region = lab-1
endpoint_url = http://127.0.0.1:1
services = own
[services own]
sts =
  endpoint_url = http://127.0.0.1:2
s3 =
  endpoint_url = http://127.0.0.1:3
"""


@pytest.mark.parametrize(
    ("variables", "found"),
    [
        ({}, ("http://127.0.0.1:1", None)),
        ({"PROFILE": "lab"}, ("http://127.0.0.1:3", "lab-1")),
        ({"PROFILE": "lab", "REGION": "lab-2"}, ("http://127.0.0.1:3", "lab-2")),
        ({"PROFILE": "lab", "ENDPOINT_URL": "http://127.0.0.1:4"}, ("http://127.0.0.1:4", None)),
        ({"PROFILE": "aws"}, (None, None)),
    ],
)
def test_the_endpoint_of_an_aws_profile_is_used(tmp_path, monkeypatch, variables, found):
    (tmp_path / "config").write_text(PROFILES)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in (variables | {"CONFIG_FILE": str(tmp_path / "config")}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    bucket = Bucket.at("s3://bucket/ledger")
    assert (bucket.endpoint, bucket.region) == found


def test_a_damaged_aws_configuration_is_named_and_not_quoted(tmp_path, monkeypatch):
    (tmp_path / "config").write_text(f"aws_secret_access_key = {SECRET}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(UsageError, match="config is not an AWS") as refused:
        Bucket.at("s3://bucket/ledger")
    assert SECRET not in str(refused.value)


def test_verify_fetches_each_file_once_and_many_at_a_time(s3):
    sim = Simulator(ledger := s3.ledger(), 1)
    for _ in range(20):
        sim.op(0, flops=1)
        sim.seal()
    sim.close()
    files = Store(ledger).files("")
    s3.requests.clear()
    s3.delay = 0.05
    assert verify(Store(ledger), trusted_keys()).ok
    fetched = [target for method, target in s3.requests if method == "GET" and "?" not in target]
    assert len(fetched) == len(set(fetched)) == len(files)
    assert s3.most_at_once >= 10


@pytest.mark.slow
def test_a_server_that_fails_or_refuses_is_never_taken_for_damage(s3, monkeypatch):
    sim = small_run(ledger := s3.ledger())
    s3.fault = lambda method, target: "busy" if target.endswith("1.arrow") else None
    result = opledger("verify", ledger)
    assert (result.status, "Cannot reach" in result.err) == (2, True)
    s3.fail(None)
    with pytest.raises(UsageError, match="there is no bucket"):
        Store(f"s3://{BUCKET}-misspelt/x").prepare()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    result = opledger("lineage", ledger, "--run", sim.run)
    assert (result.status, "SIGNATURE_DOES_NOT_MATCH" in result.err) == (2, True)
    assert "not-the-secret" not in result.err


@pytest.mark.slow
def test_a_large_file_whose_upload_breaks_off_does_not_appear(s3):
    store, data = Store(s3.ledger()), bytes(25 << 20)
    s3.fault = lambda method, target: "reset" if "partNumber=2" in target else None
    with pytest.raises(UnreachableError):
        store.create("runs/large", data)
    assert store.files("runs") == []
    s3.fail(None)
    store.create("runs/large", data)
    assert store.read("runs/large") == data


def test_a_spool_keeps_files_in_order_through_an_outage_and_within_its_bound(
    s3, spool, monkeypatch
):
    monkeypatch.setenv("OPLEDGER_SPOOL_MIB", "1")
    ledger, run = s3.ledger(), layout.new_run()
    store, files = Store(ledger).spooled(), {}
    paths = (layout.segment(run, 0, index) for index in range(20))

    def write(count):
        for path in itertools.islice(paths, count):
            store.create(path, data := os.urandom(200_000))
            files[path] = data

    write(1)
    store.flush()
    s3.fail()
    with pytest.raises(UsageError, match=r"No room within 1 MiB.*Cannot reach"):
        write(6)
    assert len(files) == 6
    assert sum(file.stat().st_size for file in spool.rglob("*-*")) <= store.backlog <= 1 << 20
    assert {path: store.read(path) for path in files} == files
    with pytest.raises(UnreachableError, match=r"5 of its files.*opledger upload"):
        store.flush(0)

    s3.requests.clear()
    s3.fault = lambda method, target: "lose" if method == "PUT" and "03.arrow" in target else None
    store.flush()
    uploads = [target for method, target in s3.requests if method == "PUT"]
    assert uploads == sorted(uploads)
    assert {path: Store(ledger).read(path) for path in files} == files
    assert (store.backlog, store.stuck, list(spool.rglob("*-*"))) == (0, None, [])

    store.create("runs/larger", bytes(2 << 20))  # With no room in the spool, it goes straight on.
    assert Store(ledger).names("runs") == ["larger"]


RECORDS = """
    import os, sys, time
    from tests.simulator import Simulator

    sim = Simulator(sys.argv[1], 1)
    print("open", flush=True)
    input()
    sim.save([sim.op(0, flops=5)])
    sim.abandon()
    os._exit(0)
"""


@pytest.mark.slow
def test_what_a_dead_notary_had_spooled_is_uploaded_later(s3, folder, pytestconfig):
    ledger, env = s3.ledger(), os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    command = [sys.executable, script(folder, RECORDS), ledger]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        s3.fail()
        job.communicate(b"\n")
    s3.fail(None)
    assert Store(ledger).files(layout.OPS) == []
    assert opledger("upload", ledger, "--json").json["uploaded"] >= 2
    assert opledger("upload", ledger, "--json").json == {"ok": True, "uploaded": 0, "held": []}
    opledger("recover", ledger)
    assert [each["flops"] for each in opledger("lineage", ledger, "--json").json] == [5]


TRAINS = """
    import os, time, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    x = torch.ones(8, 8)
    for stage in ("before", "during", "after"):
        while not os.path.exists(stage):
            time.sleep(0.02)
        x = x @ x
        dist.all_reduce(x)
        if dist.get_rank() == 0:
            torch.save(x, f"{stage}.pt")
    time.sleep(0.5)
"""


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["reset", "hang"])
def test_a_real_run_loses_nothing_to_an_outage(s3, spool, folder, fault):
    ledger = s3.ledger()
    command = [*OPLEDGER, "run", "-n", "2", "--ledger", ledger, script(folder, TRAINS)]
    with subprocess.Popen(command) as job:
        try:
            Path("before").touch()
            until(lambda: job.poll() or any("audits/0" in t for m, t in s3.requests if m == "PUT"))
            assert opledger("audit", ledger).status == 0
            s3.fail(fault)
            Path("during").touch()
            until(lambda: job.poll() or os.path.exists("during.pt"))
            time.sleep(15)  # Longer than an audit waits for an upload.
            assert list(spool.rglob("*-*"))
            s3.fail(None)
            Path("after").touch()
            assert job.wait(200) == 0
        finally:
            job.terminate()
    assert opledger("verify", ledger).status == 0
    saved = opledger("lineage", ledger, "--json").json
    assert [each["flops_by_category"]["tensor_math"] for each in saved] == [2048, 4096, 6144]
    assert list(spool.rglob("*-*")) == []


@pytest.mark.slow
def test_real_runs_share_a_ledger(location, folder):
    for stage in ("before", "during", "after"):
        Path(stage).touch()
    command = [*OPLEDGER, "run", "-n", "1", "--ledger", location, script(folder, TRAINS)]
    jobs = [subprocess.Popen(command) for _ in range(3)]
    assert [job.wait() for job in jobs] == [0, 0, 0]
    report = opledger("verify", location, "--json").json
    assert (report["ok"], [run["checkpoints"] for run in report["runs"]]) == (True, [3, 3, 3])
