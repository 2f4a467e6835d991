"""Numbering forms, so that a log's and a declaration's can be compared as columns."""

import json
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opledger.graph import Argument, Form, TensorSpec
from opledger.storage.drain import Ints
from opledger.storage.segment import Segment

UNKNOWN = -1
_SPEC = re.compile(r"(\w+)\[((?:\d{1,19},)*\d{1,19})?\]", re.ASCII)


class Key(NamedTuple):
    """A form that can be hashed, and that does not depend on the order of its arguments."""

    op: str
    args: frozenset[tuple[str, Argument]]
    results: tuple[TensorSpec, ...]


class Forms:
    def __init__(self) -> None:
        self.forms: list[Form] = []
        self._numbers: dict[Key, int] = {}

    def add(self, form: Form) -> int:
        number = self._numbers.setdefault(_key(form), len(self.forms))
        if number == len(self.forms):
            self.forms.append(form)
        return number

    def of(self, segment: Segment, rows: Ints, learn: bool = False) -> Ints:
        """The number of each row's form. One that is new is added, or else is `UNKNOWN`."""
        combined = segment.op.which[rows].astype(np.int64)
        for column in (segment.args, segment.results):
            combined = combined * len(column.words) + column.which[rows]
        distinct, which = np.unique(combined, return_inverse=True)
        examples = np.empty(len(distinct), np.int64)
        examples[which] = rows
        parsed = (_parse_row(segment, row) for row in examples.tolist())
        numbers = [self.add(f) if learn else self._numbers.get(key, UNKNOWN) for f, key in parsed]
        return np.array(numbers, np.int64)[which]


def form_at(segment: Segment, row: int) -> Form:
    return _parse_row(segment, row)[0]


def describe(form: Form) -> str:
    args = ", ".join(f"{name}={_words(value)}" for name, value in form.args.items())
    return f"{form.op}({args}) -> {', '.join(map(str, form.results)) or 'nothing'}"


def _words(argument: Argument) -> str:
    return f"[{', '.join(map(_words, argument))}]" if isinstance(argument, tuple) else str(argument)


def _key(form: Form) -> Key:
    return Key(form.op, frozenset(form.args.items()), form.results)


def _parse_row(segment: Segment, row: int) -> tuple[Form, Key]:
    return _parse(segment.op.at(row), segment.args.at(row), segment.results.at(row))


@lru_cache(1 << 14)
def _parse(op: str, args: str, results: str) -> tuple[Form, Key]:
    try:
        named = {name: _argument(value) for name, value in json.loads(args).items()}
        form = Form(op, named, _argument(json.loads(results)))
        if not all(isinstance(result, TensorSpec) for result in form.results):
            raise ValueError(results)
        hash(_key(form))
    except (ValueError, TypeError, AttributeError, RecursionError):
        form = Form(op, {"unreadable": f"{args} {results}"[:200]}, ())
    return form, _key(form)


def _argument(value: Any) -> Any:
    if isinstance(value, str) and (spec := _SPEC.fullmatch(value)):
        return TensorSpec(spec[1], tuple(map(int, spec[2].split(","))) if spec[2] else ())
    return tuple(map(_argument, value)) if isinstance(value, list) else value
