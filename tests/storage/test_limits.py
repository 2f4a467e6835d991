"""Input past a limit is refused with the reason, within a cap on memory and on processor time."""

import json
import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import msgpack
import numpy as np
import pyarrow as pa
import pytest

from opledger.audit import certificate
from opledger.storage import layout, limits, segment
from opledger.storage.ipc import decompressed_size
from opledger.storage.limits import LIMITS, check_json, check_msgpack
from opledger.storage.records import pack
from opledger.storage.streams import member_runs
from tests.commands import opledger, script
from tests.forgery import arrow_file
from tests.simulator import Simulator, small_run

_STRAYS = 1200
"""Devices with a far-off seal each. Their square, in paths, would pass the cap."""

CAPPED = """
    import json, resource, sys, psutil
    from pathlib import Path
    from tests.commands import opledger
    from tests.forgery import forged

    cases = json.loads(sys.argv[1])
    assert opledger("verify", "honest").status == 0  # Libraries load before the cap.
    assert opledger("certificate", "issue", "first.pt", "--ledger", "honest").status == 0
    me = psutil.Process()
    resource.setrlimit(resource.RLIMIT_DATA, (me.memory_info().data + (256 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(me.cpu_times()[:2])) + 20,) * 2)
    for name, (words, file) in cases.items():
        if file:
            with forged(words[1], file, Path(name).read_bytes()):
                result = opledger(*words)
        else:
            result = opledger(*words)
        print(json.dumps([name, result.status, " ".join((result.out + result.err).split())]))
"""


def with_column(data, name, column):
    table = pa.ipc.open_file(data).read_all()
    return arrow_file(table.set_column(table.schema.get_field_index(name), name, column))


def with_reads(data, count):
    rows = pa.ipc.open_file(data).read_all().num_rows
    reads = pa.ListArray.from_arrays([0] + [count] * rows, np.zeros(count, np.int64))
    return with_column(data, "reads", reads)


def with_text(data, name, *words):
    which = np.zeros(pa.ipc.open_file(data).read_all().num_rows, np.int32)
    return with_column(data, name, pa.DictionaryArray.from_arrays(which, pa.array(words)))


def with_body(data, body):
    return msgpack.packb(msgpack.unpackb(data) | {"body": body})


def test_each_limit_gives_a_clear_refusal_under_a_cap_on_memory_and_time(folder, pytestconfig):
    sim = small_run("honest")
    ops, seal, opening = (
        layout.segment(sim.run, 0, 0),
        layout.seal(sim.run, 0, 0),
        layout.opening(sim.run),
    )
    data, record, many = sim.store.read(ops), sim.store.read(opening), LIMITS.values
    crowd = msgpack.unpackb(msgpack.unpackb(record)["body"])
    crowd["devices"] = [{"key": b"", "kind": ""}] * (LIMITS.devices + 1)
    forgeries = {
        "268,435,456 bytes when decompressed": (ops, with_reads(data, 40 << 20)),
        "4,194,304 inputs": (ops, with_reads(data, LIMITS.inputs + 1)),
        "33,554,432 bytes of text": (ops, with_text(data, "op", "x" * (LIMITS.text_bytes + 1))),
        "1,048,576 distinct texts": (ops, with_text(data, "op", *[""] * (LIMITS.rows + 1))),
        "but it is past the limit of 64 levels": (ops, with_text(data, "args", "[" * 100_000)),
        "33,554,432 values": (
            opening,
            with_body(record, b"\xdd%b%b" % (many.to_bytes(4), b"\x90" * many)),
        ),
        "record (it is past the limit of 64 levels": (
            opening,
            with_body(record, b"\x91" * 100_000),
        ),
        "262,144 devices": (opening, with_body(record, msgpack.packb(crowd))),
    }
    cases = {}
    for expected, (file, content) in forgeries.items():
        Path(expected).write_bytes(content)
        cases[expected] = (["verify", "honest"], file)
    for file, limit in {
        ops: LIMITS.segment_bytes,
        seal: LIMITS.seal_bytes,
        opening: LIMITS.file_bytes,
    }.items():
        os.truncate(Path(shutil.copytree("honest", str(limit)), file), limit + 1)
        cases[f"bytes, past the limit of {limit:,}"] = (["verify", str(limit)], None)
    deep = Path(shutil.copytree("honest", "deep"), "ops", *"d" * 200)
    deep.mkdir(parents=True)
    cases["/d/d is under no seal"] = (["verify", "deep"], None)
    strays = Path(shutil.copytree("honest", "strays"))
    for rank in range(_STRAYS):
        (stray := strays / layout.seal(sim.run, rank, 10**8 - 1)).parent.mkdir(exist_ok=True)
        stray.touch()
    crowd["devices"] = crowd["devices"][:_STRAYS]
    Path("99999999.msgpack is under").write_bytes(with_body(record, msgpack.packb(crowd)))
    cases["99999999.msgpack is under"] = (["verify", "strays", "--json"], opening)
    with open("huge.json", "wb") as file:
        file.truncate(8 << 30)
    Path("deep.json").write_text('{"x":' + "[" * 100_000)
    cases["67,108,864 bytes"] = (["certificate", "check", "huge.json", "."], None)
    cases["certificate: it is past the limit of 64"] = (
        ["certificate", "check", "deep.json", "."],
        None,
    )

    command = [sys.executable, script(folder, CAPPED), json.dumps(cases)]
    env = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    results = list(map(json.loads, subprocess.check_output(command, env=env).splitlines()))
    assert len(results) == len(cases)
    for expected, status, said in results:
        assert expected in said
        assert status == (2 if cases[expected][0][0] == "certificate" else 1)


def test_a_segment_of_too_many_ops_is_refused_before_it_is_opened():
    with pytest.raises(ValueError, match="1,048,576 ops"):
        segment.read_batch(b"", LIMITS.rows + 1)


def test_a_folder_of_too_many_files_is_refused(folder, monkeypatch):
    small_run("ledger")
    monkeypatch.setattr(limits, "LIMITS", replace(LIMITS, entries=2))
    result = opledger("verify")
    assert result.status == 2
    assert "limit of 2 files in a folder" in " ".join(result.err.split())


@pytest.mark.parametrize("compression", ["zstd", "lz4", None])
def test_the_decompressed_size_is_that_of_the_buffers_which_arrow_reads(compression):
    rng = random.Random(0)
    for _ in range(20):
        words = [rng.choice(["a", "b" * 900, None]) for _ in range(rng.randrange(3000))]
        column = pa.array(words, pa.string())
        data = arrow_file(pa.table({"a": column, "b": column.dictionary_encode()}), compression)
        actual = pa.ipc.open_file(data).read_all().get_total_buffer_size()
        assert actual <= decompressed_size(data) <= actual + 300


def nested(rng, depth):
    if not depth:
        return rng.choice([1, '"[{\\', "\\", "]]]", None])
    items = [nested(rng, 0) for _ in range(rng.randrange(3))] + [nested(rng, depth - 1)]
    rng.shuffle(items)
    return items if rng.random() < 0.5 else {f"[{at}": item for at, item in enumerate(items)}


def test_nesting_is_counted_exactly_whatever_the_strings_hold():
    rng = random.Random(0)
    for _ in range(20):
        for check, encode in ((check_json, json.dumps), (check_msgpack, msgpack.packb)):
            check(encode(nested(rng, LIMITS.nesting)))
            with pytest.raises(ValueError, match="nesting"):
                check(encode(nested(rng, LIMITS.nesting + 1)))


@pytest.mark.parametrize(
    "stream",
    ["0@0-4000000000", "0@" + "0-200000," * 9 + "1", "0@" + "0," * 300_000],
    ids=["far", "repeated", "long"],
)
def test_a_streams_name_cannot_stand_for_more_members_than_a_run_has(stream):
    with pytest.raises(ValueError, match=r"impossible members|invalid literal"):
        member_runs(stream)


@pytest.mark.parametrize("limit", [{"rows": 5}, {"inputs": 3}, {"text_bytes": 400}])
def test_a_notary_splits_what_a_reader_would_refuse(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(segment, "LIMITS", replace(LIMITS, **limit))
    sim = Simulator(tmp_path, 1)
    sim.save([sim.train(6)[0]])
    verdict = sim.close()
    assert verdict.heads[0].segments > 2
    assert verdict.conclusion.checkpoints[0].flops == 6 * 1010
    assert sim.verify().ok


def test_no_record_or_certificate_is_written_that_could_not_be_read(folder, monkeypatch):
    with pytest.raises(ValueError, match="nesting"):
        pack(nested(random.Random(0), LIMITS.nesting + 1))
    small_run("ledger")
    monkeypatch.setattr(certificate, "LIMITS", replace(LIMITS, certificate_bytes=100))
    assert opledger("certificate", "issue", "first.pt").status == 2
    assert os.listdir() == ["ledger"]
