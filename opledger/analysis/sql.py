"""A DuckDB database over some runs of a ledger."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence

import duckdb
import pyarrow as pa

from opledger.analysis.scan import Segments
from opledger.analysis.sealed import Logs
from opledger.analysis.views import QUERIES, TABLES, VIEWS, Selection, table
from opledger.audit import History
from opledger.errors import UsageError

Relation = duckdb.DuckDBPyRelation

# Left to itself, DuckDB downloads an extension when a query mentions one.
_CONFIG = {"autoinstall_known_extensions": False}


def connect() -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config=dict(_CONFIG))
    connection.execute("set global TimeZone = 'UTC'; set enable_progress_bar = false")
    return connection


class Database:
    """`partial` leaves out what is damaged and lists it in `logs.damage`, instead of raising."""

    def __init__(
        self, history: History, names: Sequence[str], partial: bool, verified: bool = False
    ) -> None:
        self.logs = Logs(history, names, partial)
        self._selection = Selection(history, names, verified)
        self._segments = Segments(self.logs)
        self._connection = connect()
        self._connection.from_arrow(self._segments).create_view("segments")
        self._made: set[str] = set()

    @property
    def connection(self) -> duckdb.DuckDBPyConnection:
        self._make(VIEWS)
        return self._connection

    def query(self, text: str, parameters: object = None) -> Relation | None:
        """Nothing for a statement without a result. Read a result inside `refusing`."""
        # Making a view takes as long as a small query does. One that names none may list them.
        self._make(set(re.findall(r"\w+", text.lower())).intersection(VIEWS) or VIEWS)
        with self.refusing():
            return self._connection.sql(text, params=parameters)

    def close(self) -> None:
        self._connection.close()

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """Turn DuckDB's errors into ours."""
        self._segments.failure = None
        try:
            yield
        except BrokenPipeError:
            raise
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            if self._segments.failure:
                raise self._segments.failure from None
            hint = f"\nThe views are {', '.join(VIEWS)}."
            is_lost = isinstance(error, duckdb.CatalogException | duckdb.ParserException)
            raise UsageError(str(error).rstrip() + hint * is_lost) from error

    def _make(self, views: Iterable[str]) -> None:
        for view in [view for view in views if view not in self._made]:
            if view in TABLES:
                self._connection.from_arrow(self._table(view)).create_view(view)
            else:
                self._connection.execute(f"create view {view} as {QUERIES[view]}")
            self._made.add(view)

    def _table(self, view: str) -> pa.Table:
        try:
            return table(view, self._selection)
        except (OverflowError, pa.ArrowException) as error:
            raise UsageError(
                f"A signed record holds a figure that the view {view} cannot: {error}. "
                "`opledger verify` names the file."
            ) from error
