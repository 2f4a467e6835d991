import io
import os
import random
import stat

import msgpack
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from cryptography.hazmat.primitives import serialization

from opledger.errors import DamageError, UsageError
from opledger.storage import layout
from opledger.storage.identity import identity, identity_file, spell_key, trusted_keys
from opledger.storage.records import FORMAT, Opening, Signed, public_key
from opledger.storage.segment import decode_segment
from opledger.storage.store import Store
from opledger.storage.streams import group_stream, members, pair_stream
from tests.simulator import Simulator, small_run


def test_polars_and_arrow_sum_flops_by_op_with_no_opledger_code(tmp_path):
    for _ in range(2):
        sim = Simulator(tmp_path, 2)
        sim.train(4, flops=1 << 62)
        sim.close()
    sums = pl.scan_ipc(tmp_path / "ops").group_by("op").agg(pl.col("flops").sum()).collect()
    assert dict(sums.iter_rows()) == {"sim.op": 16 * ((1 << 62) + 10), "all_reduce": 0}
    table = pyarrow.dataset.dataset(tmp_path / "ops", format="ipc", partitioning="hive").to_table()
    assert sorted(set(table["device"].to_pylist())) == [0, 1]
    assert table.num_rows == 4 * 13


def test_every_file_carries_the_format_version_and_tmp_is_left_empty(tmp_path):
    small_run(tmp_path)
    for file in tmp_path.rglob("*.msgpack"):
        assert msgpack.unpackb(file.read_bytes())["format"] == FORMAT
    for file in tmp_path.rglob("*.arrow"):
        assert pa.ipc.open_file(file).schema.metadata == {b"opledger.format": b"%d" % FORMAT}
    assert os.listdir(tmp_path / "tmp") == []


def test_a_file_is_created_once(tmp_path):
    store = Store(tmp_path)
    store.create("runs/a", b"first")
    with pytest.raises(FileExistsError):
        store.create("runs/a", b"second")
    assert store.read("runs/a") == b"first"
    assert store.files("tmp") == []


def test_a_pipe_in_place_of_a_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(DamageError, match="not a regular file"):
        Store(tmp_path).read("pipe")


def test_no_bit_of_a_record_can_change_unnoticed(tmp_path):
    sim = small_run(tmp_path)
    data, key = sim.store.read(layout.opening(sim.run)), public_key(identity())
    assert Signed(Opening, data, "f").by(key).run == sim.run
    for bit in range(8 * len(data)):
        changed = bytearray(data)
        changed[bit // 8] ^= 1 << bit % 8
        with pytest.raises(DamageError):
            Signed(Opening, bytes(changed), "f").by(key)


def test_a_record_of_a_later_format_says_to_upgrade(tmp_path):
    sim = small_run(tmp_path)
    record = msgpack.unpackb(sim.store.read(layout.opening(sim.run))) | {"format": FORMAT + 1}
    with pytest.raises(DamageError, match="Upgrade opledger"):
        Signed(Opening, msgpack.packb(record), "f")


LIES = {
    "did not exist yet": ("reads", lambda rows: [[-(10**9)]] * len(rows)),
    "negative": ("flops", lambda rows: [-1] * len(rows)),
    "backward": ("time", lambda rows: rows[::-1]),
    "numbers": ("seq", lambda rows: [seq + 1 for seq in rows]),
    "nulls": ("op", lambda rows: [None] * len(rows)),
    "not a valid Category": ("category", lambda rows: ["free"] * len(rows)),
    "detail is malformed": ("detail", lambda rows: ['{"type":"call"}'] * len(rows)),
}


@pytest.mark.parametrize("problem", LIES)
def test_a_segment_that_no_notary_could_have_written_is_refused(tmp_path, problem):
    sim = small_run(tmp_path)
    table = pa.ipc.open_file(sim.store.read(layout.segment(sim.run, 0, 0))).read_all()
    name, change = LIES[problem]
    field = table.schema.field(name)
    column = pa.array(change(table[name].to_pylist()), field.type)
    changed, sink = (
        table.set_column(table.schema.get_field_index(name), field, column),
        io.BytesIO(),
    )
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(changed)
    with pytest.raises(ValueError, match=problem):
        decode_segment(sink.getvalue(), 0, len(table))


def test_a_streams_name_gives_back_its_members():
    rng = random.Random(0)
    for _ in range(300):
        ranks = rng.sample(range(40), rng.randint(1, 40))
        assert members(group_stream("a@b", ranks), 40) == sorted(ranks)
    assert members(pair_stream("0", 7, 2, -5), 8) == [2, 7]
    assert group_stream("3", range(5, 100_000, 8)) == "3@5-99997/8"


def test_the_identity_is_made_once_and_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert trusted_keys() == frozenset()
    assert not identity_file().exists()
    assert public_key(identity()) == public_key(identity())
    assert stat.S_IMODE(identity_file().stat().st_mode) == 0o600
    identity_file().write_text("scribble")
    with pytest.raises(UsageError, match="Restore it"):
        identity()


def test_a_trusted_key_may_be_text_or_a_file_as_people_save_it(tmp_path, monkeypatch):
    key = identity().public_key()
    raw, text = key.public_bytes_raw(), spell_key(key.public_bytes_raw())
    pem = key.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "windows.txt").write_text(f"{text}\r\n", "utf-8-sig")
    (tmp_path / "key.pem").write_bytes(pem.replace(b"\n", b"\r\n"))
    for given in (text, text.upper(), raw.hex(), tmp_path / "windows.txt", tmp_path / "key.pem"):
        assert trusted_keys([str(given)]) == {raw}
    with pytest.raises(UsageError, match="not a public key"):
        trusted_keys([text[:-1]])
