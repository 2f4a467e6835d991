"""Matplotlib figures as inline SVG that takes its colours and its font from the page.

No text of a user's goes into a figure.
"""

import functools
import io
import re
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

P = ParamSpec("P")

INK, MUTED, RULE, PAPER = "#1b2330", "#5b6575", "#dfe3ea", "#fffffe"
BLUE, TEAL, ORANGE, RED = "#3b82f6", "#0d9488", "#f97316", "#c62828"
_VARIABLES = {INK: "ink", MUTED: "muted", RULE: "rule", PAPER: "card", TEAL: "backward", RED: "bad"}

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "opledger",
    "font.size": 9,
    "text.color": INK,
    "axes.edgecolor": RULE,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": RULE,
    "xtick.color": RULE,
    "ytick.color": RULE,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "legend.frameon": False,
}


def chart(
    width: float, height: float
) -> Callable[[Callable[Concatenate[Axes, P], None]], Callable[P, Markup]]:
    """Turn a function that draws on axes into one that gives SVG, of so many inches."""

    def decorate(draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, Markup]:
        @functools.wraps(draw)
        def drawn(*args: P.args, **kwargs: P.kwargs) -> Markup:
            # From the defaults, since a user's own settings could ask for LaTeX or image files.
            with matplotlib.style.context(["default", _STYLE]):
                figure, text = Figure((width, height), layout="constrained"), io.StringIO()
                draw(figure.add_subplot(), *args, **kwargs)
                figure.savefig(text, format="svg", transparent=True)
            return Markup(_inline(text.getvalue()))

        return drawn

    return decorate


def _inline(svg: str) -> str:
    svg = re.sub(r"<(metadata|style)\b.*?</\1>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)  # They would repeat from one figure to the next.
    for colour, name in _VARIABLES.items():
        svg = svg.replace(colour, f"var(--{name})")
    return svg
