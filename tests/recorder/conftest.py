import contextlib

import pytest
import torch

import opledger
from tests.commands import sql

CHECKS = ("opledger.check", "opledger.kernel", "opledger.digest")


class Recorded:
    """What a `with recorded() as run:` block logged."""

    def __init__(self, session):
        self.session = session

    def rows(self, where="true"):
        own = f"run = '{self.session.run}' and op not in {CHECKS}"
        query = f"from ops where {own} and ({where}) order by seq"
        return sql(self.session.ledger, query)

    @property
    def tensor_math(self):
        return sum(row["flops"] for row in self.rows("category = 'tensor_math'"))

    @property
    def lineages(self):
        return [saved.lineage.tensor_math for saved in self.session.checkpoints]

    @property
    def gaps(self):
        return {(gap.code, gap.subject) for gap in self.session.gaps if gap.code != "unsampled"}


@pytest.fixture
def recorded(folder):
    @contextlib.contextmanager
    def record(allowed=(), **options):
        torch.manual_seed(0)
        with opledger.record(**options) as session:
            yield Recorded(session)
        assert [finding for finding in session.findings if finding.code not in allowed] == []

    return record
