"""A query's result as JSON, CSV, Parquet or cells of text. DuckDB formats it, a batch at a time."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import duckdb
import msgspec

from opledger.analysis.sql import Relation, connect

_BATCH = 1 << 14
_NUMBER = re.compile(r"u?(tiny|small|big|huge)int|u?integer|decimal|float|double|bignum")
_NESTED = ("list", "array", "struct", "map", "union")
_NOT_JSON = re.compile(r'("(?:[^"\\]|\\.)*")|NaN|-?Infinity')
# Where a spreadsheet splits at semicolons or tabs, a cell may also begin in the middle of ours.
_FORMULA = r'(^|[;\t\r\n])([\f\v\pZ"]*[-=+@\x{FF0B}\x{FF0D}\x{FF1D}\x{FF20}])'


def numeric(relation: Relation) -> list[int]:
    return [at for at, kind in enumerate(relation.types) if _NUMBER.fullmatch(kind.id)]


def cells(relation: Relation) -> Iterator[list[tuple[str, ...]]]:
    """Batches of rows, with a null as no text."""
    columns = ", ".join(f"coalesce({text}, '')" for text in _texts(relation))
    for batch in relation.project(columns).to_arrow_reader(_BATCH):
        yield list(zip(*(column.to_pylist() for column in batch.columns), strict=True))


def as_json(relation: Relation) -> Iterator[str]:
    """A list of objects. Integers are exact, times are RFC 3339, and NaN and infinities null."""
    parts = []
    for at, (name, kind) in enumerate(
        zip(_distinct(relation.columns), relation.types, strict=True)
    ):
        value = f"#{at + 1}"
        if kind.id.startswith("timestamp"):
            value = f"strftime({value}::timestamp, '%Y-%m-%dT%H:%M:%S.%fZ')"
        key = msgspec.json.encode(name).decode()
        parts += [_literal(f"{',' if at else '{'}{key}:"), f"coalesce(to_json({value}), 'null')"]
    start = "[\n"
    for lines in _lines(relation, f"concat({', '.join(parts)}, '}}')"):
        text = ",\n".join(lines)
        if "NaN" in text or "Infinity" in text:
            text = _NOT_JSON.sub(lambda match: match[1] or "null", text)
        yield start + text
        start = ",\n"
    yield "[]\n" if start == "[\n" else "\n]\n"


def as_csv(relation: Relation) -> Iterator[str]:
    """Text is quoted, and gets an apostrophe wherever a spreadsheet could take it for a formula."""
    numbers = numeric(relation)
    fields = [text if at in numbers else _quoted(text) for at, text in enumerate(_texts(relation))]
    names = [_quoted(_literal(name)) for name in _distinct(relation.columns)]
    with connect() as connection:
        header = connection.sql(f"select {_joined(names)}").fetchall()[0][0] + "\n"
    # A reader would take an empty line for no row.
    for lines in _lines(relation, f"coalesce(nullif({_joined(fields)}, ''), '\"\"')"):
        yield header + "\n".join(lines) + "\n"
        header = ""
    yield header


def write_parquet(relation: Relation, file: Path) -> None:
    """By way of Arrow, since DuckDB by itself writes 128-bit integers as floats."""
    with connect() as connection:
        rows = connection.from_arrow(relation.to_arrow_reader(_BATCH))
        rows.to_parquet(str(file), compression="zstd", use_tmp_file=False)


def _text_writer(form: Callable[[Relation], Iterator[str]]) -> Callable[[Relation, Path], None]:
    def write(relation: Relation, file: Path) -> None:
        with file.open("w", encoding="utf-8", newline="") as text:
            text.writelines(form(relation))

    return write


WRITERS = {".parquet": write_parquet, ".csv": _text_writer(as_csv), ".json": _text_writer(as_json)}


def _lines(relation: Relation, line: str) -> Iterator[list[str]]:
    batches = relation.project(line).to_arrow_reader(_BATCH)
    return (batch.column(0).to_pylist() for batch in batches if len(batch))


def _texts(relation: Relation) -> list[str]:
    return [
        f"to_json(#{at})::varchar" if kind.id in _NESTED else f"#{at}::varchar"
        for at, kind in enumerate(relation.types, 1)
    ]


def _quoted(text: str) -> str:
    inert = f"regexp_replace({text}, {_literal(_FORMULA)}, '\\1''\\2', 'g')"
    return f"""'"' || replace({inert}, '"', '""') || '"'"""


def _joined(fields: list[str]) -> str:
    return "concat({})".format(", ',', ".join(fields))


def _literal(text: str) -> str:
    return str(duckdb.ConstantExpression(text))


def _distinct(names: list[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        free = (f"{name}_{n}" for n in range(1, len(names) + 1))
        taken[next(n for n in free if n not in {*taken, *names}) if name in taken else name] = None
    return list(taken)
