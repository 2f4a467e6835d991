"""What every kind of store promises."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from opledger.audit import verify
from opledger.errors import DamageError, UsageError
from opledger.storage import layout
from opledger.storage.identity import trusted_keys
from opledger.storage.limits import LIMITS
from opledger.storage.shelf import Shelf
from opledger.storage.store import Store
from tests.simulator import Simulator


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

    with pytest.raises((FileExistsError, UsageError), match="File exists|has another file"):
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
