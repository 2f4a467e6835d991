"""Fuzz the readers of bytes: `python -m fuzz.formats TARGET [libFuzzer's options]`."""

import base64
import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

import atheris
import msgpack
import pyarrow as pa

with atheris.instrument_imports(include=["opledger.storage", "opledger.audit.certificate"]):
    from opledger.audit import certificate
    from opledger.audit.verdict import Verdict
    from opledger.errors import DamageError, UsageError
    from opledger.storage import ipc, limits, records, segment, streams
    from opledger.storage.identity import identity, trusted_keys

from tests.commands import opledger
from tests.forgery import arrow_file, varied_ledger


def read_segment(data: bytes) -> None:
    with contextlib.suppress(ValueError):
        # The pool's peak shows an allocation that the sum from the metadata did not foresee.
        peak, stated = pa.default_memory_pool().max_memory(), ipc.decompressed_size(data)
        try:
            segment.decode_segment(data, 0, ROWS)
        finally:
            assert pa.default_memory_pool().max_memory() <= max(peak, 2 * stated + (1 << 20))


def read_record(data: bytes) -> None:
    for kind in (records.Opening, records.Seal, Verdict):
        with contextlib.suppress(DamageError):
            records.Signed(kind, data, "file")
        with contextlib.suppress(ValueError):
            records.unpack(data, kind)


def read_stream(data: bytes) -> None:
    with contextlib.suppress(ValueError):
        assert all(0 <= rank < 64 for rank in streams.members(data.decode(), 64))
    with contextlib.suppress(ValueError):
        limits.check_json(data.decode())


def read_certificate(data: bytes) -> None:
    """As an envelope, and as the statement in one that a trusted key has signed."""
    signature = identity().sign(certificate._authenticated(certificate.PAYLOAD_TYPE, data))
    envelope = {
        "payloadType": certificate.PAYLOAD_TYPE,
        "payload": base64.b64encode(data).decode(),
        "signatures": [{"sig": base64.b64encode(signature).decode()}],
    }
    for content in (data, json.dumps(envelope).encode()):
        Path("certificate").write_bytes(content)
        with contextlib.suppress(UsageError):
            if certificate.read_certificate("certificate", trusted_keys()):
                opledger("certificate", "check", "certificate", "seeds")


def seeds(target: str) -> list[bytes]:
    global ROWS
    varied_ledger("ledger")
    if target == "segment":
        data = max(Path("ledger/ops").glob("*/device=0/00000000.arrow")).read_bytes()
        table = pa.ipc.open_file(data).read_all()
        ROWS = len(table)
        return [data, arrow_file(table, None)]
    if target == "record":
        files = [file.read_bytes() for file in Path("ledger").rglob("*.msgpack")]
        return files + [msgpack.unpackb(file)["body"] for file in files]
    if target == "certificate":
        opledger("certificate", "issue", "tuned.pt", "-o", "issued")
        data = Path("issued").read_bytes()
        return [data, base64.b64decode(json.loads(data)["payload"])]
    return [b"0@0-7", b"3@1-57/8,60", b"0@1>2#-5", b'[{"a":"\\"["}]' * 40]


if __name__ == "__main__":
    target, crashes = sys.argv[1], f"-artifact_prefix={os.getcwd()}/"
    os.chdir(tempfile.mkdtemp(prefix="opledger-fuzz-"))
    os.environ["XDG_CONFIG_HOME"] = os.getcwd()
    os.mkdir("seeds")
    for number, seed in enumerate(seeds(target)):
        Path("seeds", str(number)).write_bytes(seed)
    atheris.Setup([sys.argv[0], crashes, *sys.argv[2:], "seeds"], globals()[f"read_{target}"])
    atheris.Fuzz()
