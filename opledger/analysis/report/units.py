"""Figures at a glance. The page has the exact ones in its tables and tooltips."""

from decimal import Decimal

from opledger.analysis.lineage import utc
from opledger.words import figure

_TIMES = {
    "days": 86_400_000_000,
    "hours": 3_600_000_000,
    "minutes": 60_000_000,
    "seconds": 1_000_000,
    "milliseconds": 1000,
}


def short(value: float) -> str:
    """Three digits and a power of ten, such as 2.15e10."""
    if abs(value) < 1e6:
        return f"{value:,.0f}"
    digits, _, power = f"{Decimal(value):.2e}".partition("e")
    return f"{float(digits):g}e{int(power)}"


def data(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.0f} EB"


def width(part: int, whole: int) -> str:
    """Of a bar, in CSS."""
    return f"{100 * min(max(part, 0), whole) / whole if whole > 0 else 0:.2f}%"


def percent(part: float, whole: float) -> str:
    """Never 0% of something or 100% of less or more than all."""
    share = 100 * part / whole if whole else 0
    if part in (0, whole) or not whole:
        return f"{share:.0f}%"
    if share < 0.1:
        return "<0.1%"
    if 99.9 < share < 100.1:
        return ">99.9%" if part < whole else ">100%"
    return f"{share:,.1f}%"


def unit_of_time(microseconds: int) -> tuple[str, int]:
    fitting = (unit for unit in _TIMES.items() if microseconds >= 1.01 * unit[1])
    return next(fitting, ("milliseconds", 1000))


def duration(microseconds: int) -> str:
    unit, length = unit_of_time(microseconds)
    return f"{figure(microseconds / length)} {unit}"


def moment(microseconds: int) -> str:
    try:
        return f"{utc(microseconds):%Y-%m-%d %H:%M:%S} UTC"
    except OverflowError:
        return "an impossible time"
