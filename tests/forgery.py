"""Ledgers as a dishonest signer could write them: any value anywhere, under good signatures."""

import contextlib
import functools
import io
import json
import operator
from pathlib import Path
from unittest import mock

import msgpack
import pyarrow as pa

from opledger.analysis.views import VIEWS
from opledger.api.session import notarised
from opledger.audit import Charter
from opledger.storage import layout, records
from opledger.storage.hashing import hash_bytes
from opledger.storage.policy import Policy
from opledger.storage.robustness import Outcome, Robustness
from opledger.storage.rows import Call, Note, Rename
from opledger.storage.store import Store
from tests.analysis.traces.made import save_dumps
from tests.commands import opledger
from tests.simulator import Simulator

PACKED = {"body", "declaration", "attestation", "statement", "summaries", "mandate"}
"""Fields whose bytes are msgpack themselves."""
DELETE = object()


def varied_ledger(ledger):
    """Two runs, of which the second builds on the first, with most kinds of row."""
    first = Simulator(ledger, 2)
    weights = first.train(1)
    saved = first.save([first.send(weights[0], 1), first.load(1)], "base.pt")
    first.close()
    sim = Simulator(ledger, 2, policy=Policy())
    weights = sim.train(1, {rank: sim.load(rank, saved) for rank in sim.ranks})
    for rank in sim.ranks:
        sizes = {"sends": (4, 4), "receives": (4, 4), "gives": True, "takes": True}
        weights[rank] = sim.call(
            rank, Call("0@0,1", "all_to_all", "float32", **sizes), [weights[rank]]
        )
    sim.save([weights[0]], "tuned.tmp")
    sim.event(0, Rename("tuned.tmp", "tuned.pt"))
    sim.event(1, Note("to-host", "item"))
    sim.close()


def statements(ledger, scratch):
    """Add a robustness result and an import that lacks a rank. Returns the two runs."""
    file = hash_bytes(b"weights")
    result = Robustness(
        file, (file,), file, file, file, "ibp", False, 0.1, (0, 1), (Outcome.CERTIFIED,)
    )
    charter = Charter(purpose=records.Purpose.ROBUSTNESS, statement=records.pack(result))
    with notarised(Store(ledger), "certify", charter) as (session, _):
        pass
    done, begun = ("0", "all_reduce", True), ("0", "all_reduce", False)
    save_dumps(dumps := Path(scratch, "dumps"), {"0": [0, 1, 2]}, [[done, begun], [done], None])
    return session.run, opledger("import", dumps, "--ledger", ledger, "--json").json["run"]


def unfold(file, data):
    """A file as plain lists and dicts, down into the records and the JSON that it holds."""
    if not file.endswith(".arrow"):
        return _unfold(msgpack.unpackb(data))
    table = pa.ipc.open_file(data).read_all()
    table = table.set_column(1, "time", table["time"].cast(pa.int64()))
    return [
        row | {"flops": int(row["flops"]), "detail": json.loads(row["detail"] or "null")}
        for row in table.to_pylist()
    ]


def _unfold(value, key=None):
    if isinstance(value, dict):
        return {name: _unfold(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_unfold(item, key) for item in value]
    is_packed = key in PACKED and isinstance(value, bytes)
    return {"packed": _unfold(msgpack.unpackb(value))} if is_packed else value


def _fold(value):
    if isinstance(value, dict):
        if list(value) == ["packed"]:
            return msgpack.packb(_fold(value["packed"]), default=str)
        return {name: _fold(item) for name, item in value.items()}
    return [_fold(item) for item in value] if isinstance(value, list) else value


def arrow_file(table, compression="zstd"):
    sink, options = io.BytesIO(), pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_file(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue()


def places(tree, place=()):
    """The keys that lead to each value."""
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    for key, item in items:
        yield (*place, key)
        if isinstance(item, dict | list):
            yield from places(item, (*place, key))


def changed(file, data, place, value):
    """The file with another value in one place. A callable is given the value that was there."""
    tree = unfold(file, data)
    holder = functools.reduce(operator.getitem, place[:-1], tree)
    if value is DELETE:
        del holder[place[-1]]
    else:
        holder[place[-1]] = value(holder[place[-1]]) if callable(value) else value
    if not file.endswith(".arrow"):
        return msgpack.packb(_fold(tree), default=str)
    rows = [row | {"detail": row["detail"] and json.dumps(row["detail"])} for row in tree]
    return arrow_file(pa.Table.from_pylist(rows, pa.ipc.open_file(data).schema))


@contextlib.contextmanager
def forged(ledger, file, data):
    """Put `data` in place of a file, as if its signers had signed that and all that follows it.

    In place of signing again, every signature and root passes, and it keeps the old file's hash.
    """
    files = {Path(ledger, file): data}
    if file.endswith(".arrow"):
        run, (device, index) = layout.run_of(file), file[:-6].rpartition("=")[2].split("/")
        seal = Path(ledger, layout.seal(run, int(device), int(index)))
        files[seal] = changed(seal.name, seal.read_bytes(), ("body", "packed", "size"), len(data))
    before = {path: path.read_bytes() for path in files}
    old, blake3 = {files[path]: before[path] for path in files}, records.blake3
    with (
        mock.patch.object(records, "blake3", lambda data: blake3(old.get(data, data))),
        mock.patch.object(records, "Ed25519PublicKey"),
        mock.patch("opledger.audit.history.audit_root", return_value=mock.ANY),
    ):
        try:
            for path, content in files.items():
                path.write_bytes(content)
            yield
        finally:
            for path, content in before.items():
                path.write_bytes(content)


def readers(ledger, scratch):
    """Each command that reads a ledger. It must end with a status, whatever the ledger holds."""
    every_view = " union all ".join(f"select max(hash(v)) from {view} v" for view in VIEWS)

    def run(*words):
        Path(scratch, "out").unlink(missing_ok=True)
        return opledger(*words)

    commands = {
        "verify": ("verify", ledger),
        "status": ("status", ledger),
        "lineage": ("lineage", ledger),
        "lineage --json": ("lineage", ledger, "--json"),
        "explain": ("explain", ledger, "tuned.pt"),
        "diff": ("diff", ledger),
        "sql": ("sql", ledger, every_view),
        "report": ("report", ledger, "-o", Path(scratch, "out")),
        "export": ("export", ledger, "-o", Path(scratch, "out")),
    }
    return {name: functools.partial(run, *words) for name, words in commands.items()}
