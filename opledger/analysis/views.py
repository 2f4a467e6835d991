"""The SQL views: those over the segments, and the tables of what the signed records say."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from msgspec.structs import asdict

from opledger.analysis.lineage import is_imported, lineages
from opledger.analysis.robustness import results
from opledger.audit import History, Run
from opledger.storage.identity import spell_key
from opledger.storage.rows import BLOCKS_PER_OP
from opledger.storage.segment import FLOPS

Row = dict[str, Any]
_TEXT, _INT, _TIME, _BOOL = pa.string(), pa.int64(), pa.timestamp("us"), pa.bool_()

QUERIES = {
    "ops": f"""
        select run, device, seq, time, op, category, flops, dtype, args, results, module, phase,
            training,
            [if(r > 0, seq * {BLOCKS_PER_OP} - r, -r) for r in reads] as inputs,
            range(
                seq * {BLOCKS_PER_OP} + 1,
                seq * {BLOCKS_PER_OP} + 1 + least(writes, {BLOCKS_PER_OP})
            ) as outputs,
            detail, imported
        from segments""",
    "calls": """
        select run, device, seq, time, op, c.stream,
            row_number() over (partition by run, device, imported, c.stream order by seq) as number,
            c.kind, c.dtype, coalesce(c.elements, 0) as elements, c.root, c.reduce,
            coalesce(c.gives, false) as gives, coalesce(c.takes, false) as takes,
            c.sends, c.receives, imported
        from (
            select run, device, seq, time, op, imported, from_json(detail, '{
                "stream": "varchar", "kind": "varchar", "dtype": "varchar", "elements": "bigint",
                "root": "integer", "reduce": "varchar", "gives": "boolean", "takes": "boolean",
                "sends": ["bigint"], "receives": ["bigint"]}') as c
            from segments where category = 'communication'
        )
        where c.stream is not null""",
    "spot_checks": """
        select run, device, c.seq, time, c.op, coalesce(c.entries, 0) as entries,
            if(c.entries > 0, coalesce(c.excess, 0) = 0, null) as ok,
            coalesce(c.excess, 0) as excess, c.operands, c.digest, imported
        from (
            select run, device, time, imported, from_json(detail, '{
                "type": "varchar", "seq": "bigint", "op": "varchar", "entries": "bigint",
                "excess": "integer", "operands": "varchar", "digest": "varchar"}') as c
            from segments where op = 'opledger.check'
        )
        where c.type = 'spot-check'""",
    "kernels": """
        select distinct run, device, k.digest, k.name, k.loader, k.matrix, imported
        from (
            select run, device, imported, from_json(detail, '{
                "type": "varchar", "digest": "varchar", "name": "varchar", "loader": "varchar",
                "matrix": "boolean"}') as k
            from segments where op = 'opledger.kernel'
        )
        where k.type = 'kernel' and k.digest <> ''
        """,
}

_AUDIT = {"ok": _BOOL, "ops": _INT, "flops": FLOPS, "root": _TEXT}


class Selection(NamedTuple):
    """The runs that the tables are about. Some of the `names` may be of runs that are damaged."""

    history: History
    names: Sequence[str]
    verified: bool

    @property
    def runs(self) -> list[Run]:
        return [self.history.runs[name] for name in self.names if name in self.history.runs]


class _Table(NamedTuple):
    rows: Callable[[Selection], Iterable[Row]]
    columns: dict[str, pa.DataType]


TABLES = {
    "checkpoints": _Table(
        lambda of: map(asdict, lineages(of.history, of.names)),
        {
            "checkpoint": _TEXT,
            "run": _TEXT,
            "number": _INT,
            "path": _TEXT,
            "time": _TIME,
            "devices": pa.list_(_INT),
            "digests": pa.list_(_TEXT),
            "size": _INT,
            "flops": FLOPS,
            "flops_by_category": pa.map_(_TEXT, FLOPS),
            "flops_unclaimed": FLOPS,
            "flops_ceiling": FLOPS,
            "at_least": _BOOL,
            "ceiling_at_least": _BOOL,
            "flops_declared": FLOPS,
            "at_most": _BOOL,
            "parents": pa.list_(_TEXT),
        },
    ),
    "audits": _Table(
        lambda of: (row for run in of.runs for row in _audits(run)),
        {"run": _TEXT, "number": _INT, "time": _TIME, "closing": _BOOL, **_AUDIT},
    ),
    "findings": _Table(
        lambda of: (asdict(each) for name in of.names for each in of.history.findings(name)),
        {
            "run": _TEXT,
            "code": _TEXT,
            "message": _TEXT,
            "devices": pa.list_(_INT),
            "file": _TEXT,
        },
    ),
    "gaps": _Table(
        lambda of: (
            asdict(gap) | {"run": run.id, "message": gap.message}
            for run in of.runs
            for gap in of.history.gaps(run)
        ),
        {"run": _TEXT, "code": _TEXT, "subject": _TEXT, "count": FLOPS, "message": _TEXT},
    ),
    "checks": _Table(
        lambda of: (
            {"run": run.id, "measure": measure, "count": count}
            for run in of.runs
            for verdict in run.verdicts[-1:]
            for measure, count in verdict.conclusion.checks.items()
        ),
        {"run": _TEXT, "measure": _TEXT, "count": FLOPS},
    ),
    "robustness": _Table(
        lambda of: (asdict(result) for result in results(of.history) if result.run in of.names),
        {
            "run": _TEXT,
            "model": _TEXT,
            "checkpoints": pa.list_(_TEXT),
            "method": _TEXT,
            "custom": _BOOL,
            "radius": pa.float64(),
            "inputs": _INT,
            "certified": _INT,
            "summary": _TEXT,
            "ok": _BOOL,
        },
    ),
    "runs": _Table(
        lambda of: (_run(of.history, run) | {"verified": of.verified} for run in of.runs),
        {
            "run": _TEXT,
            "started": _TIME,
            "script": _TEXT,
            "devices": _INT,
            "operator": _TEXT,
            "purpose": _TEXT,
            "closed": _BOOL,
            **_AUDIT,
            "verified": _BOOL,
        },
    ),
}
VIEWS = (*QUERIES, *TABLES)


def table(view: str, of: Selection) -> pa.Table:
    rows, columns = TABLES[view]
    labelled = [row | {"imported": is_imported(of.history, row["run"])} for row in rows(of)]
    return pa.Table.from_pylist(labelled, pa.schema(columns | {"imported": _BOOL}))


def _audits(run: Run) -> Iterator[Row]:
    for verdict in run.verdicts:
        yield {
            "run": run.id,
            "number": verdict.number,
            "time": verdict.time,
            "closing": verdict.closing,
            "ok": verdict.ok,
            "ops": verdict.conclusion.ops,
            "flops": verdict.conclusion.flops.total,
            "root": verdict.root.hex(),
        }


def _run(history: History, run: Run) -> Row:
    return [{}, *_audits(run)][-1] | {
        "run": run.id,
        "started": run.opening.time,
        "script": run.opening.script,
        "purpose": run.opening.purpose.value,
        "devices": len(run.opening.devices),
        "operator": spell_key(run.opening.operator),
        "closed": run.closed,
        "ok": not history.findings(run.id),
    }
