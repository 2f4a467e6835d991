"""The page's figures."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap, LogNorm, Normalize, to_rgba
from matplotlib.ticker import FuncFormatter, MaxNLocator

from opledger.analysis.report.lateness import Lateness
from opledger.analysis.report.limits import Marks
from opledger.analysis.report.svg import BLUE, INK, MUTED, ORANGE, PAPER, RED, TEAL, chart
from opledger.analysis.report.tally import Floats, Tally
from opledger.analysis.report.traffic import Traffic, band_of
from opledger.analysis.report.units import data, short, unit_of_time
from opledger.attest.judgement import Standing

ROWS = 64
"""The timeline has at most so many."""
_DOTS = 200
"""Checkpoints that are marked on a curve."""
_MARKERS = ((INK, PAPER, 8), (TEAL, TEAL, 4))
"""A ring and a dot, so that both are seen where they meet."""
_NAMED = 8


def _fading(colour: str, least: float, most: float) -> LinearSegmentedColormap:
    """An image cannot follow the page's theme, so it lets the page show through."""
    return LinearSegmentedColormap.from_list("", [to_rgba(colour, least), to_rgba(colour, most)])


def _time_axis(axes: Axes, tally: Tally, times: Sequence[int] | Floats) -> Floats:
    unit, microseconds = unit_of_time(tally.span)
    axes.set_xlabel(f"{unit.capitalize()} since the first op, by the hosts' clocks")
    axes.set_xlim(0, tally.span / microseconds)
    return (np.asarray(times, np.float64) - tally.first) / microseconds


def _rank_axis(axis: Axis, most: int = 8) -> None:
    axis.set_major_locator(MaxNLocator(most, integer=True, min_n_ticks=1, steps=[1, 2, 4, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda rank, _: f"{int(rank):,}"))


@chart(10, 2.9)
def cumulative(axes: Axes, tally: Tally, marks: Marks, limits: Mapping[str, int]) -> None:
    x = _time_axis(axes, tally, np.clip(tally.edges, tally.first, tally.last).astype(float))
    y = np.concatenate(([0], np.cumsum(tally.flops)))
    axes.fill_between(x, y, color=BLUE, alpha=0.1, linewidth=0)
    axes.plot(x, y, color=BLUE, linewidth=1.8, label="Executed by this run")
    some = np.unique(np.linspace(0, len(marks.times) - 1, min(len(marks.times), _DOTS), dtype=int))
    at = _time_axis(axes, tally, marks.times)[some].clip(0, x[-1])
    scale = 1 if len(some) < 40 else 0.6
    for (name, figures), (edge, face, size) in zip(marks.figures.items(), _MARKERS, strict=False):
        y = np.array(figures, float)[some]
        axes.plot(at, y, "o", mec=edge, mfc=face, ms=size * scale, label=name, clip_on=False)
    for (name, limit), dashes in zip(limits.items(), ("--", ":", "-.", "-"), strict=False):
        axes.axhline(float(limit), color=RED, linestyle=dashes, linewidth=1.2, label=name)
    axes.set_ylim(0, 1.08 * max(axes.dataLim.ymax, *map(float, limits.values()), 1))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: short(value)))
    axes.set_ylabel("FLOPs")
    axes.grid(axis="y")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0.2)


@chart(10, 4.2)
def timeline(axes: Axes, tally: Tally, late: Lateness, blamed: Sequence[int]) -> None:
    """A band shows its devices' mean rate and their worst delay, so one in thousands is seen."""
    count = len(tally.devices)
    band = band_of(count, ROWS)
    starts = np.arange(0, count, band)
    ops = np.add.reduceat(tally.ops, starts) / np.diff(starts, append=count)[:, None]
    behind = np.maximum.reduceat(late.behind, starts)
    axes.figure.set(figheight=min(0.75 + 0.22 * count, 4.2))

    x = _time_axis(axes, tally, tally.edges.astype(float))
    extent = (x[0], x[-1], len(starts) * band - 0.5, -0.5)
    busiest = float(np.quantile(ops[ops > 0], 0.95))
    image = _fading(BLUE, 0.12, 0.7)(np.minimum(ops / busiest, 1)) * (ops > 0)[..., None]
    image = np.where((behind > 0.1)[..., None], _fading(ORANGE, 0.3, 1)(behind), image)
    axes.set(ylabel="Rank", ylim=(count - 0.5, -0.5))
    axes.imshow(image, extent=extent, aspect="auto", interpolation="none")
    if count <= 32:
        axes.hlines(
            np.arange(count - 1) + 0.5, x[0], x[-1], PAPER, linewidth=2 if count < 17 else 1
        )
    _rank_axis(axes.yaxis)

    named: dict[int, str] = {}
    slow = (each.device for each in late.stragglers[:_NAMED])
    for rank, colour in (*((r, RED) for r in blamed[:_NAMED]), *((r, INK) for r in slow)):
        if all(abs(rank - other) > count / 24 for other in named):
            named[rank] = colour
    if named:
        side = axes.secondary_yaxis("right")
        side.set_ticks(list(named), [f"rank {rank:,}" for rank in named], weight="bold")
        side.tick_params(color=ORANGE, width=2, length=6)
        for label, colour in zip(side.get_yticklabels(), named.values(), strict=True):
            label.set_color(colour)


@chart(5.2, 4.1)
def matrix(axes: Axes, traffic: Traffic, count: int) -> None:
    sent = np.ma.masked_less_equal(traffic.matrix, 0)
    is_wide = sent.max() > 30 * sent.min()
    scale = LogNorm(sent.min(), sent.max()) if is_wide else Normalize(0, sent.max())
    end = len(sent) * traffic.band - 0.5
    colours = _fading(BLUE, 0.1, 0.55 if count <= 4 else 0.9)
    image = axes.imshow(sent, colours, scale, interpolation="none", extent=(-0.5, end, end, -0.5))
    axes.set(
        xlabel="To rank", xlim=(-0.5, count - 0.5), ylabel="From rank", ylim=(count - 0.5, -0.5)
    )
    axes.spines[:].set_visible(True)
    for axis in (axes.xaxis, axes.yaxis):
        _rank_axis(axis, 8 if count < 1000 else 5)
    if count <= 16:
        between = np.arange(count - 1) + 0.5
        axes.hlines(between, -0.5, end, PAPER, linewidth=2)
        axes.vlines(between, -0.5, end, PAPER, linewidth=2)
    if count <= 4:
        axes.figure.set(figheight=2.8)
        for row, column in np.argwhere(traffic.matrix):
            axes.text(column, row, data(sent[row, column]), ha="center", va="center", size=8)
        return
    key = axes.figure.colorbar(image, format=FuncFormatter(lambda size, _: data(size)), shrink=0.8)
    if is_wide:
        key.set_ticks(np.geomspace(sent.min(), sent.max(), 5).tolist())
    key.minorticks_off()
    key.outline.set_visible(False)


@chart(10, 2.2)
def capacities(axes: Axes, devices: Sequence[Standing]) -> None:
    """What each device proved. One with no proof is at 0."""
    for ok, name, style in ((True, "Passed", "o"), (False, "Failed", "x")):
        if own := [each for each in devices if each.ok is ok]:
            x, y = zip(*((d.slot, d.proven.tops if d.proven else 0) for d in own), strict=True)
            colour, size = (BLUE, 3) if ok else (RED, 6)
            axes.plot(x, y, style, color=colour, markersize=size, label=name, clip_on=False)
    _rank_axis(axes.xaxis)
    axes.set(xlabel="Device", ylabel="int8 TOPS", ylim=(0, 1.1 * axes.dataLim.ymax or 1))
    axes.grid(axis="y")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, labelcolor=MUTED)
