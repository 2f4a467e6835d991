"""A policy: what a run may do. It is written as TOML, and signed into the run at its start."""

import contextlib
import difflib
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterable
from decimal import Decimal, InvalidOperation
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct

from opledger.errors import UsageError
from opledger.findings import GAP_CODES, UNCOUNTED
from opledger.storage import layout

_MAX_BYTES = 1 << 20
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DTYPE = re.compile(r"bool|bfloat16|q?u?int\d+(x\d)?|float(16|32|64|[48]_\w+)|complex(32|64|128)")
_HASH = re.compile(r"[0-9a-f]{64}")
_CHECKPOINT = re.compile(r"([^/]+)(/[1-9][0-9]*)?")
_MISSPELT_OP = re.compile(r"|.*::.*|torch\.ops\..*|aten\.\w+\.\w+")
_BELOW_LIMITS = sorted(
    UNCOUNTED
    | {"unknown-ancestry", "nothing-recorded", "unclaimed-flops", "imported", "stale-parent"}
)


class Policy(Struct, frozen=True, omit_defaults=True):
    """None allows everything. `audit_every` is in seconds."""

    name: str = ""
    max_checkpoint_flops: int | None = None
    max_run_flops: int | None = None
    limit_applies_to: str = "ceiling"
    allowed_ops: tuple[str, ...] | None = None
    allowed_dtypes: tuple[str, ...] | None = None
    allowed_parents: tuple[str, ...] | None = None
    allowed_kernels: tuple[str, ...] | None = None
    inference_only: bool = False
    forbidden_gaps: tuple[str, ...] = ()
    accepted_gaps: tuple[str, ...] = ()
    """Those with which a limit is held only to what is known."""
    stop_on_violation: bool = False
    audit_every: float | None = None

    def allows_op(self, op: str) -> bool:
        if self.allowed_ops is None or op.startswith("opledger."):
            return True
        names = (op, op.removeprefix("aten."))
        return any(fnmatchcase(name, pattern) for name in names for pattern in self.allowed_ops)

    def allows_dtype(self, dtype: str) -> bool:
        return self.allowed_dtypes is None or dtype in self.allowed_dtypes

    def forbids_gap(self, code: str) -> bool:
        return code in self.forbidden_gaps or "all" in self.forbidden_gaps


def read_policy(path: str | os.PathLike[str]) -> Policy:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_BYTES + 1)
        if len(text) > _MAX_BYTES:
            raise ValueError("it is larger than 1 MiB")
        given = _parse(text)
        if not given:
            raise ValueError("it sets nothing")
        return Policy(**{key: _setting(key, value) for key, value in given.items()})
    except OSError as error:
        raise UsageError(f"Cannot read the policy {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UsageError(f"The policy {path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        cause = str(error) if str(error).endswith((".", "?")) else f"{error}."
        raise UsageError(f"The policy {path} is not valid: {cause}") from error


def whole_number(value: object, what: str) -> int:
    """A count of FLOPs, as an integer or as text such as `1e25` or `10_000`."""
    try:
        number = Decimal(value if isinstance(value, str | Decimal) else str(value))
        if re.fullmatch(r"[1-9]\d{0,2}\.000", str(number)):
            raise UsageError(
                f"For {what}, '{value}' could mean {number:.0f} or {number:.0f}000. "
                "Write it without the dot."
            )
        if 0 <= number < 10**38 and number == number.to_integral_value():
            return int(number)
    except InvalidOperation:
        pass
    raise UsageError(
        f"{what} needs a whole number from 0 to 1e38, such as 1e25, and not '{value}'."
    )


def duration(value: object, what: str) -> float:
    """Seconds, from text such as `90s`, `10m` or `1.5h`."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd])", str(value).strip().lower(), re.ASCII)
    if not match:
        raise UsageError(f"{what} needs a number and s, m, h or d, such as 10m, and not '{value}'.")
    return float(match[1]) * _SECONDS[match[2]]


def share(value: object, what: str) -> float:
    """A number from 0 to 1, from text such as `0.01` or `1%`."""
    text = str(value).strip()
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(text.removesuffix("%")) / (100 if "%" in text else 1)) <= 1:
            return number
    raise UsageError(f"{what} needs a share from 0 to 1, such as 0.01 or 1%, and not '{value}'.")


def _parse(text: str) -> dict[str, Any]:
    try:
        # As a float, 1e25 would be 10000000000000000905969664.
        return tomllib.loads(text, parse_float=_exact)
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+), column \d+\)$", str(error))
        line = text.split("\n")[int(at[1]) - 1] if at else text.rstrip().rpartition("\n")[2]
        raise ValueError(
            f"{error}: {line[:200]!r}. In TOML, write numbers as 1e25 or 10_000, text in "
            '"straight quotes", and each key once'
        ) from error


def _exact(number: str) -> Decimal:
    try:
        return Decimal(number)
    except InvalidOperation:
        raise ValueError(f"the exponent of {number} is out of range") from None


def _setting(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        raise ValueError(f"[{key}] is a table, and all keys belong at the top of the file")
    return _READERS[_one_of(key, _READERS, "key")](value, key)


def _one_of(word: str, known: Collection[str], what: str) -> str:
    if word in known:
        return word
    close = difflib.get_close_matches(word.lower(), known, 1, 0.5)
    advice = f"Did you mean '{close[0]}'?" if close else f"The choices are {', '.join(known)}"
    raise ValueError(f"'{word}' is no {what}. {advice}")


def _of_type(kind: type, described: str) -> Callable[[Any, str], Any]:
    def read(value: Any, key: str) -> Any:
        if not isinstance(value, kind):
            raise ValueError(f"{key} needs {described}, and not {value!r}")
        return value

    return read


_text = _of_type(str, "text in quotes")
_switch = _of_type(bool, "true or false, without quotes")


def _words(value: Any, key: str) -> tuple[str, ...]:
    items: Iterable[Any] = value if isinstance(value, list) else [value]
    return tuple(_text(item, key).strip() for item in items)


def _dtypes(value: Any, key: str) -> tuple[str, ...]:
    names = tuple(word.lower().removeprefix("torch.") for word in _words(value, key))
    for name in names:
        if not _DTYPE.fullmatch(name):
            _one_of(name, ("float64", "float32", "float16", "bfloat16", "int8"), "dtype")
    return names


def _ops(value: Any, key: str) -> tuple[str, ...]:
    patterns = _words(value, key)
    for pattern in filter(_MISSPELT_OP.fullmatch, patterns):
        raise ValueError(
            f"{key} needs a namespace, a dot and a name with no overload, such as 'aten.mm', "
            f"or a pattern, such as 'aten.*', and not '{pattern}'"
        )
    return patterns


def _parents(value: Any, key: str) -> tuple[str, ...]:
    words = _words(value, key)
    for word in words:
        named = _CHECKPOINT.fullmatch(word.lower())
        is_run = named and layout.run_of(layout.opening(named[1]))
        if not (is_run or _HASH.fullmatch(word.lower())):
            raise ValueError(
                f"{key} needs a file's BLAKE3 hash of 64 hex digits, a run's whole id, "
                f"or a checkpoint as RUN/NUMBER, and not '{word}'"
            )
    return tuple(word.lower() for word in words)


def _kernels(value: Any, key: str) -> tuple[str, ...]:
    digests = tuple(word.lower() for word in _words(value, key))
    for word in (word for word in digests if not _HASH.fullmatch(word)):
        raise ValueError(f"{key} needs a kernel's digest of 64 hex digits, and not '{word}'")
    return digests


_READERS: dict[str, Callable[[Any, str], Any]] = {
    "name": _text,
    "max_checkpoint_flops": whole_number,
    "max_run_flops": whole_number,
    "limit_applies_to": lambda value, key: _one_of(
        _text(value, key), ("ceiling", "lineage"), "figure"
    ),
    "allowed_ops": _ops,
    "allowed_dtypes": _dtypes,
    "allowed_parents": _parents,
    "allowed_kernels": _kernels,
    "inference_only": _switch,
    "forbidden_gaps": lambda value, key: tuple(
        _one_of(word, (*GAP_CODES, "all"), "kind of gap") for word in _words(value, key)
    ),
    "accepted_gaps": lambda value, key: tuple(
        _one_of(word, _BELOW_LIMITS, "gap that keeps a limit from being checked")
        for word in _words(value, key)
    ),
    "stop_on_violation": _switch,
    "audit_every": duration,
}
assert list(_READERS) == list(Policy.__struct_fields__)
