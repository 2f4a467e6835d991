"""`opledger.open`: a ledger from Python."""

import os
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

import duckdb
import pyarrow as pa

from opledger import audit
from opledger.analysis import caveats
from opledger.analysis.diff import Diff, Side, compare, latest
from opledger.analysis.explain import Explanation, explain
from opledger.analysis.lineage import Lineage, lineages, named
from opledger.analysis.sealed import LedgerError
from opledger.analysis.sql import Database
from opledger.analysis.views import VIEWS
from opledger.errors import UsageError
from opledger.findings import Finding
from opledger.storage.identity import trusted_keys
from opledger.storage.store import Store
from opledger.words import plural

if TYPE_CHECKING:
    import polars

# Other processes would import the caller's script again, which few scripts expect.
_HERE = audit.Pool(size=1)

Name = str | os.PathLike[str] | int | Lineage


class LedgerWarning(UserWarning):
    """A ledger has not been verified, has findings, holds imported runs or is read in part."""


class Ledger:
    """Some runs of a ledger, with the verdicts that they had when it was opened."""

    def __init__(
        self,
        store: Store,
        run: str | None = None,
        verification: audit.Report | None = None,
        partial: bool = False,
    ) -> None:
        self.runs = store.select(run)
        """Their ids."""
        self.history = audit.History(store).read(store.runs())
        if verification and not verification.ok:
            raise LedgerError(*verification.findings)
        roots = {each.run: each.root for each in verification.runs} if verification else {}
        self.verified = all(roots.get(name, "") == self._root(name) for name in self.runs)
        """Whether these very verdicts were derived again, with a trusted key and no finding."""
        self.database = Database(self.history, self.runs, partial, self.verified)

    def _root(self, name: str) -> str | None:
        run = self.history.runs.get(name)
        return run.verdicts[-1].root.hex() if run and run.verdicts else None

    @property
    def connection(self) -> duckdb.DuckDBPyConnection:
        """With all the views."""
        return self.database.connection

    def sql(self, query: str, parameters: object = None) -> pa.Table:
        """`parameters` is a list for `?`, or a dict for `$name`."""
        relation = self.database.query(query, parameters)
        with self.database.refusing():
            return pa.table({}) if relation is None else relation.to_arrow_table()

    def table(self, view: str) -> pa.Table:
        """All of a view, in memory."""
        return self.sql(f"from {_view(view)}")

    def polars(self, view: str) -> "polars.LazyFrame":
        """A view that is read when the frame is collected, as far as the query needs it."""
        frame: polars.LazyFrame = self.connection.cursor().view(_view(view)).pl(lazy=True)
        return frame

    @cached_property
    def checkpoints(self) -> list[Lineage]:
        """Oldest first, as `opledger lineage --json` lists them."""
        return lineages(self.history, self.runs)

    def checkpoint(self, name: Name) -> Lineage:
        """Given as a file, a saved path or `RUN/NUMBER`. Of a folder's, the largest."""
        name = name.checkpoint if isinstance(name, Lineage) else name
        return named(self.checkpoints, str(name) if isinstance(name, int) else os.fspath(name))[0]

    @property
    def verdicts(self) -> list[audit.Verdict]:
        return [verdict for run in self.database.logs.runs.values() for verdict in run.verdicts]

    @property
    def findings(self) -> list[Finding]:
        """Those of the verdicts, and the damage that reading has come across."""
        signed = (finding for name in self.runs for finding in self.history.findings(name))
        return list(dict.fromkeys((*signed, *self.damage)))

    @property
    def damage(self) -> list[Finding]:
        """What the answers so far have left out, if the ledger was opened with `partial`."""
        return self.database.logs.damage

    @property
    def caveats(self) -> list[str]:
        return [
            *[caveats.UNVERIFIED] * (not self.verified),
            *caveats.imported(self.history, self.runs),
            *caveats.failed(self.history, self.runs),
        ]

    def explain(self, checkpoint: Name, *parents: "Ledger") -> Explanation:
        """`parents` are other ledgers that hold runs behind the checkpoint."""
        histories = [each.history for each in (self, *parents)]
        return explain(histories, self.checkpoint(checkpoint), _HERE)

    def diff(
        self, a: str | int | None = None, b: str | int | None = None, other: "Ledger | None" = None
    ) -> Diff:
        """Compare `RUN`s, `RUN:DEVICE`s or the latest run's devices. `b` may be in `other`.

        With neither, compare the two latest runs, or the latest of each ledger.
        """
        ours, theirs = self.database, (other or self).database
        if a is None and b is None:
            a, b = latest(ours, 1) + latest(theirs, 1) if other else latest(ours, 2)
        if a is None or b is None:
            raise UsageError("Give two runs or two devices to compare, or neither.")
        return compare(Side.named(ours, str(a)), Side.named(theirs, str(b)))

    def close(self) -> None:
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "verified" if self.verified else "not verified"
        return f"<Ledger {self.history.store.location}: {plural(len(self.runs), 'run')}, {state}>"


def _view(name: str) -> str:
    if name not in VIEWS:
        raise UsageError(f"There is no view {name}. The views are {', '.join(VIEWS)}.")
    return name


def open(
    ledger: str | os.PathLike[str] = "ledger",
    *,
    run: str | None = None,
    verify: bool = False,
    trust: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    partial: bool = False,
) -> Ledger:
    """Open all runs of a ledger, or one. Its caveats come as a LedgerWarning.

    `verify` first does what `opledger verify` does, with the local identity and the keys in
    `trust`, and raises LedgerError on any finding. An answer that meets a damaged file raises it
    too, unless `partial` asks for what can be read.
    """
    keys = [trust] if isinstance(trust, str | os.PathLike) else trust
    if keys and not verify:
        raise UsageError("Keys are only checked with verify=True.")
    store, report = Store.existing(ledger), None
    if verify:
        report = audit.verify(store, trusted_keys(map(str, keys)), run=run, pool=_HERE)
    opened = Ledger(store, run, report, partial)
    if notes := opened.caveats:
        advice = " Pass verify=True to check that." * (not opened.verified)
        warnings.warn(" ".join([notes[0] + advice, *notes[1:]]), LedgerWarning, stacklevel=2)
    return opened
