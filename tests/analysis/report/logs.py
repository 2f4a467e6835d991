"""Logs with chosen times, modules and calls, as segments or as a sealed run with no verdict."""

from typing import NamedTuple

import msgspec
import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from opledger.analysis.report.tally import DeviceTally, Tally
from opledger.audit import Charter, History, open_run
from opledger.storage.chain import Chain
from opledger.storage.drain import Batch
from opledger.storage.identity import identity
from opledger.storage.records import Enrolled, public_key
from opledger.storage.rows import Call, Phase, Scope, Site
from opledger.storage.segment import decode_segment, encode_segment
from opledger.storage.store import Store
from opledger.storage.streams import group_stream, pair_stream

START, MS = 1_800_000_000_000_000, 1000


class Row(NamedTuple):
    """`time` is in microseconds from the start."""

    time: int
    flops: int = 0
    op: str = "aten.mm"
    dtype: str = "float32"
    module: str = ""
    phase: Phase = Phase.FORWARD
    call: Call | None = None


def all_reduce(ranks, group="0", elements=1000):
    return Call(group_stream(group, ranks), "all_reduce", "float32", elements, None, "", True, True)


def batch(rows):
    def site(row):
        category = "communication" if row.call else "tensor_math"
        detail = row.call and msgspec.json.encode(row.call).decode()
        return Site(row.op, category, row.flops, row.dtype, "{}", "[]", 1, detail)

    return Batch(
        sites=list(map(site, rows)),
        site=np.arange(len(rows)),
        scopes=[Scope(row.module, row.phase) for row in rows],
        scope=np.arange(len(rows)),
        training=np.zeros(len(rows), bool),
        time=np.array([START + row.time for row in rows], np.int64),
        offsets=np.zeros(len(rows) + 1, np.int64),
        inputs=np.zeros(0, np.int64),
    )


def segment(rows):
    return decode_segment(encode_segment(batch(rows), 0), 0, len(rows))


def tally_of(logs, size=1000):
    """Each log is cut into segments of so many rows."""
    devices = [DeviceTally() for _ in logs]
    for device, rows in zip(devices, logs, strict=True):
        for at in range(0, len(rows), size):
            device.add(segment(rows[at : at + size]))
    return Tally(devices)


def seal(ledger, logs, script="train.py", **charter):
    store, keys = Store(ledger), [Ed25519PrivateKey.generate() for _ in logs]
    roster = [Enrolled(public_key(key), "gpu") for key in keys]
    run = open_run(store, identity(), script, public_key(keys[0]), roster, Charter(**charter)).run
    opening = History(store).read([run]).runs[run].digests[0]
    for rank, (key, rows) in enumerate(zip(keys, logs, strict=True)):
        Chain(store, run, rank, opening).append(batch(rows), key)
    return run


def steps(arrive, calls, count=10, period=200 * MS):
    """One rank's steps: two products, and then each call at its time into the step."""
    return [
        row
        for start in range(0, count * period, period)
        for row in (
            Row(start, 10**12, module="Net.first"),
            Row(start + MS, 2 * 10**12, module="Net.first", phase=Phase.BACKWARD),
            *(Row(start + at * MS, call=call) for at, call in zip(arrive, calls, strict=True)),
        )
    ]


def seal_cluster(ledger, count, slow):
    """Eight ranks share a layer, four of those a pipeline, and the pipelines their gradients."""

    def log(rank):
        first, stage, delay = rank - rank % 8, rank // 8 % 4, 60 * (rank // 8 == slow // 8)
        calls = [
            all_reduce(range(first, first + 8), f"t{first}", 1 << 22),
            *[Call(pair_stream("0", rank - 8, rank, 0), "message", "int8", 1 << 20)] * (stage > 0),
            *[Call(pair_stream("0", rank, rank + 8, 0), "message", "int8", 1 << 20, gives=True)]
            * (stage < 3 and rank + 8 < count),
            replicas[rank % 32],
        ]
        return steps([70 if rank == slow else 10, *[20 + delay] * (len(calls) - 1)], calls)

    replicas = [all_reduce(range(at, count, 32), f"d{at}", 1 << 26) for at in range(32)]
    return seal(ledger, [log(rank) for rank in range(count)])
