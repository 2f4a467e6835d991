"""Recording real runs, and cutting their logs into other segments."""

import os
from itertools import pairwise
from unittest import mock

import numpy as np
import pyarrow as pa

import opledger
from opledger.storage.drain import Batch
from opledger.storage.rows import BLOCKS_PER_OP, Scope, Site
from opledger.storage.segment import decode_segment, encode_segment


def record(folder, script, **options):
    """Run a function under the recorder, and return its log as one batch."""
    with (
        mock.patch.dict(os.environ, XDG_CONFIG_HOME=str(folder / "config")),
        opledger.record(folder / "ledger", **options) as run,
    ):
        script()
    rows = []
    for file in sorted((folder / "ledger" / "ops" / f"run={run.run}").glob("*/*.arrow")):
        rows += pa.ipc.open_file(file).read_all().to_pylist()
    for row in rows:
        row["reads"] = [row["seq"] * BLOCKS_PER_OP - r if r > 0 else -r for r in row["reads"]]
    return batch_of(rows)


def batch_of(rows):
    """Rows are dictionaries of a segment's columns, whose `reads` are blocks."""
    sites, scopes = {}, {}
    site, scope = [], []
    for row in rows:
        columns = (row["dtype"], row["args"], row["results"], row["writes"])
        site.append(
            sites.setdefault(
                Site(row["op"], row["category"], int(row["flops"]), *columns), len(sites)
            )
        )
        scope.append(scopes.setdefault(Scope(row["module"], row["phase"]), len(scopes)))
    return Batch(
        list(sites),
        np.array(site),
        list(scopes),
        np.array(scope),
        np.array([row["training"] for row in rows]),
        np.zeros(len(rows), np.int64),
        np.cumsum([0, *(len(row["reads"]) for row in rows)]),
        np.array([block for row in rows for block in row["reads"]], np.int64),
    )


def encoded(log, cuts=()):
    """The log's segments as they are stored, each with its first op and its length."""

    for start, end in pairwise([0, *cuts, len(log.site)]):
        rows, offsets = slice(start, end), log.offsets[start : end + 1]
        part = Batch(
            log.sites,
            log.site[rows],
            log.scopes,
            log.scope[rows],
            log.training[rows],
            log.time[rows],
            offsets - offsets[0],
            log.inputs[offsets[0] : offsets[-1]],
        )
        yield encode_segment(part, start), start, end - start


def segments(log, cuts=()):
    return [decode_segment(*stored) for stored in encoded(log, cuts)]
