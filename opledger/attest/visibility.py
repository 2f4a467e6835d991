"""Which devices `CUDA_VISIBLE_DEVICES` leaves, by CUDA's rules. NVML itself ignores it."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple


class Candidate(NamedTuple):
    """A device that might be visible: a whole card, or a MIG slice of one."""

    card: int
    card_uuid: str
    uuid: str
    path: str = ""
    """A slice's older name, `MIG-GPU-uuid/instance/compute instance`."""


def visible(candidates: Sequence[Candidate], variable: str | None) -> list[Candidate]:
    """The visible devices, in order.

    The list ends at the first entry that names no device or several, or that mixes indices with
    UUIDs. Naming a device twice hides them all. Naming a card in MIG mode gives its first slice.
    """
    if variable is None:
        return list(candidates)
    chosen: list[Candidate] = []
    entries = [entry.strip() for entry in variable.split(",")]
    find = _by_uuid if entries[0].startswith(("GPU-", "MIG-")) else _by_index
    for entry in entries:
        found = find(candidates, entry)
        if not found:
            break
        if found[0] in chosen:
            return []
        chosen.append(found[0])
    return chosen


def well_formed(variable: str) -> str:
    """The list up to the first entry that could name a device on no machine, such as `-1`."""
    return ",".join(takewhile(re.compile(r"\s*(\+?[0-9]|GPU-|MIG-)").match, variable.split(",")))


def _by_index(candidates: Sequence[Candidate], entry: str) -> list[Candidate]:
    number = re.match(r"\+?[0-9]{1,9}", entry)  # Like strtoul, CUDA ignores what follows.
    return [c for c in candidates if number and c.card == int(number[0])]


def _by_uuid(candidates: Sequence[Candidate], entry: str) -> list[Candidate]:
    if entry.startswith("GPU-"):
        found = [c for c in candidates if c.card_uuid.startswith(entry)]
        return found if len({c.card for c in found}) == 1 else []
    if entry.startswith("MIG-"):
        found = [c for c in candidates if c.uuid.startswith(entry) or c.path == entry]
        return found if len(found) == 1 else []
    return []
