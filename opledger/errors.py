"""The two ways in which opledger refuses: the request is wrong, or the ledger is."""


class UsageError(ValueError):
    """The request cannot be carried out. The message says why and what to do."""


class UnsizedError(UsageError):
    """A graph has a symbolic size that was given no value."""


class DamageError(Exception):
    """A file of a ledger is not what opledger wrote. Verification turns this into a finding."""

    def __init__(self, code: str, file: str, problem: str) -> None:
        super().__init__(code, file, problem)
        self.code = code
        self.file = file
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.file} {self.problem}"
