"""Figures and users' text, as they are shown to people."""

import re

UNKNOWN = "-"

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(value: object) -> str:
    """Text that cannot move the cursor, start a line or reverse the direction of writing."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def flops(value: int) -> str:
    """Exact while that is easy to read. JSON always is."""
    return f"{value:,}" if value < 10**15 else f"{value:.4e}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def figure(value: float) -> str:
    """Three significant digits at least, and never an exponent for a large number."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def size(count: int | None) -> str:
    if count is None:
        return UNKNOWN
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def rate(bytes_per_second: float | None) -> str:
    return UNKNOWN if bytes_per_second is None else f"{figure(bytes_per_second / 1e9)} GB/s"
