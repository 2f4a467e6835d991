"""Filling in the templates. All text is escaped, and only the figures are markup."""

import time
from importlib.metadata import version

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from opledger import words
from opledger.analysis.report import charts, coverage, limits, units, verdict
from opledger.analysis.report.breakdown import breakdown
from opledger.analysis.report.contents import Contents
from opledger.analysis.report.lateness import NOISE, SHARE
from opledger.analysis.report.traffic import band_of
from opledger.storage.identity import spell_key
from opledger.storage.imported import CAVEAT
from opledger.storage.rows import Phase
from opledger.storage.streams import name_ranks

LONGEST = 600
"""Characters of one path, name or message. `--json` has them whole."""


def _shown(value: object) -> object:
    if isinstance(value, Markup):
        return value
    text = str(value)
    if len(text) > LONGEST:
        text = f"{text[: LONGEST * 2 // 3]} … {text[-LONGEST // 3 :]}"
    return words.safe(text)


def render(contents: Contents) -> str:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (
        *(words.plural, words.figure, words.size, words.rate, spell_key, name_ranks),
        *(units.short, units.data, units.percent, units.width, units.duration, units.moment),
    )
    environment.filters |= {function.__name__: function for function in filters}
    environment.filters["number"] = "{:,}".format
    environment.globals |= {
        "ledger": contents,
        "charts": charts,
        "coverage": coverage,
        "limits": limits,
        "verdict": verdict,
        "band_of": band_of,
        "breakdown": breakdown,
        "PHASES": [phase.value for phase in Phase],
        "CAVEAT": CAVEAT,
        "NOISE": NOISE,
        "SHARE": SHARE,
        "version": version("opledger"),
        "now": time.time_ns() // 1000,
    }
    return environment.get_template("page.html").render()
