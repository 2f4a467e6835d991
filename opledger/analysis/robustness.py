"""The robustness results that a ledger holds, each with the checkpoints that it is about."""

import os
from collections.abc import Sequence

from msgspec import Struct

from opledger.audit import History
from opledger.storage.hashing import hash_tree
from opledger.storage.identity import spell_key
from opledger.storage.robustness import Outcome, robustness_of


class Certified(Struct, frozen=True):
    """`model` names the weights as they were given, and `ok` is whether its run has no finding."""

    run: str
    operator: str
    model: str
    digests: tuple[str, ...]
    checkpoints: tuple[str, ...]
    method: str
    custom: bool
    radius: float
    inputs: int
    certified: int
    summary: str
    ok: bool


def results(history: History) -> list[Certified]:
    stated = [(run, robustness_of(run.opening)) for run in history.runs.values()]
    if not any(result for _, result in stated):
        return []
    saves = [saved for run in history.runs.values() for saved in run.checkpoints()]
    return [
        Certified(
            run=run.id,
            operator=spell_key(run.opening.operator),
            model=(*result.weights, result.graph)[0].name,
            digests=tuple(file.digest for file in result.weights),
            checkpoints=tuple(saved.name for saved in saves if result.is_about(saved.files)),
            method=result.method,
            custom=result.custom,
            radius=result.radius,
            inputs=len(result.outcomes),
            certified=result.outcomes.count(Outcome.CERTIFIED),
            summary=result.summary,
            ok=not history.findings(run.id),
        )
        for run, result in stated
        if result
    ]


def about_file(candidates: Sequence[Certified], path: str) -> list[Certified]:
    """The results for the weights in a file or a folder, which are known by their content."""
    if not candidates or not os.path.exists(path):
        return []
    held = {file.digest for file in hash_tree(path)}
    return [result for result in candidates if result.digests and held.issuperset(result.digests)]
