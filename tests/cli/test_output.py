from pathlib import Path

import pytest

from tests.commands import opledger
from tests.simulator import small_run


@pytest.mark.parametrize("command", [["report"], ["export"], ["sql", "ledger", "from ops"]])
def test_a_private_file_stays_private_when_it_is_replaced(command, folder):
    small_run("ledger")
    (file := Path("out.json")).touch(0o600)
    assert opledger(*command, "-o", file).status == 0
    assert (file.stat().st_mode & 0o777, file.stat().st_size > 0) == (0o600, True)
