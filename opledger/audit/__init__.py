"""The coordinator, the verdicts that it signs, and their verification from the files alone."""

from opledger.audit.coordinator import Coordinator
from opledger.audit.history import History, Run
from opledger.audit.opening import Charter, bearing_on, mandate, open_run
from opledger.audit.schedule import Schedule
from opledger.audit.verdict import Verdict
from opledger.audit.verify import Pool, Report, RunState, verify

__all__ = [
    "Charter",
    "Coordinator",
    "History",
    "Pool",
    "Report",
    "Run",
    "RunState",
    "Schedule",
    "Verdict",
    "bearing_on",
    "mandate",
    "open_run",
    "verify",
]
