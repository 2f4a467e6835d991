"""A robustness result, as it is signed into the opening of a run whose purpose is `robustness`."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct

from opledger.storage.records import Opening, Purpose, unpack
from opledger.storage.rows import File


class Outcome(StrEnum):
    CERTIFIED = "certified"
    NOT_CERTIFIED = "not-certified"
    MISCLASSIFIED = "misclassified"


class Robustness(Struct, frozen=True):
    """Each file is named as it was on the command line, and a built-in specification by method."""

    graph: File
    weights: tuple[File, ...]
    """The files that the weights came from, which is often the graph's alone."""
    inputs: File
    labels: File
    specification: File
    method: str
    custom: bool
    """Whether the specification is a user's own, which was only tested and may be unsound."""
    radius: float
    clip: tuple[float, float] | None
    outcomes: tuple[Outcome, ...]

    @property
    def counts(self) -> dict[str, int]:
        return {outcome.value: self.outcomes.count(outcome) for outcome in Outcome}

    @property
    def summary(self) -> str:
        by = f"the custom certifier {self.method}, which may be unsound" if self.custom else None
        clip = f", clipped to [{self.clip[0]:.15g}, {self.clip[1]:.15g}]" if self.clip else ""
        return (
            f"{self.counts[Outcome.CERTIFIED]:,} of {len(self.outcomes):,} inputs certified "
            f"at radius {self.radius:.15g}{clip}, by {by or self.method}"
        )

    def is_about(self, files: Iterable[File]) -> bool:
        """Whether a checkpoint with these files holds the very bytes that the weights came from."""
        held = {file.digest for file in files}
        return bool(self.weights) and all(file.digest in held for file in self.weights)


def robustness_of(opening: Opening) -> Robustness | None:
    """The result that a run states, if any. Raises ValueError if its statement is malformed."""
    if opening.purpose is not Purpose.ROBUSTNESS:
        return None
    return unpack(opening.statement or b"", Robustness)
