"""Running the parts of a benchmark that the command line names, or all of them."""

import os
import sys
import tempfile
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

OUTCOMES = {True: "met", False: "MISSED", None: ""}


class Figure(NamedTuple):
    """`met` is None for a figure with no target."""

    name: str
    value: str
    met: bool | None = None


Part = Callable[[], Iterable[Figure]]


def run_parts(*parts: Part, skip: Container[str] = (), **named: Part) -> None:
    """Print the figures that each part yields, and exit with 1 if one missed its target.

    `skip` names the parts whose outside data is absent.
    """
    by_name, missed = {part.__name__: part for part in parts} | named, False
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"There is no part {min(unknown)}. There are {', '.join(by_name)}.")
    with tempfile.TemporaryDirectory() as config:
        os.environ["XDG_CONFIG_HOME"] = config  # So that the user's own identity signs nothing.
        for name in sys.argv[1:] or by_name:
            print(name + ": skipped, as its data is absent" * (name in skip), flush=True)
            if name in skip:
                continue
            for figure in by_name[name]():
                outcome = OUTCOMES[figure.met]
                print(f"  {outcome:7} {figure.name}: {figure.value}", flush=True)
                missed |= outcome == "MISSED"
    sys.exit(int(missed))
