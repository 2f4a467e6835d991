"""What a policy file may say, where a mistake would otherwise go unnoticed."""

import pytest

from opledger.errors import UsageError
from opledger.storage.policy import read_policy

RUN = "20270102-150000-0123456789ab"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "policy.toml").write_text(text)
        return read_policy(tmp_path / "policy.toml")

    return read


@pytest.mark.parametrize("number", ["1e99999999999999999999", "1e-99999999999999999999"])
def test_an_exponent_out_of_range_is_an_error_that_names_the_number(read, number):
    with pytest.raises(UsageError, match=f"the exponent of {number} is out of range"):
        read(f"max_run_flops = {number}")


def test_a_hint_ends_with_its_question_mark(read):
    with pytest.raises(UsageError, match=r"Did you mean 'max_run_flops'\?$"):
        read("max_run_flop = 1")


@pytest.mark.parametrize("parent", ["Base.pt", "", "ab" * 31, RUN[:15], f"{RUN}/", f"{RUN}/a.pt"])
def test_a_parent_that_can_match_nothing_is_refused(read, parent):
    with pytest.raises(UsageError, match=f"needs a file's BLAKE3 hash .* and not '{parent}'"):
        read(f'allowed_parents = ["{parent}"]')


@pytest.mark.parametrize("parent", ["AB" * 32, RUN, f"{RUN}/10"])
def test_a_parent_is_a_hash_a_run_or_a_checkpoint(read, parent):
    assert read(f'allowed_parents = ["{parent}"]').allowed_parents == (parent.lower(),)


@pytest.mark.parametrize("op", ["aten::mm", "", "torch.ops.aten.mm", "aten.mm.default"])
def test_an_op_that_is_not_spelt_as_in_the_log_is_refused(read, op):
    with pytest.raises(UsageError, match=f"such as 'aten.mm'.* and not '{op}'"):
        read(f'allowed_ops = ["add", "{op}"]')


@pytest.mark.parametrize("op", ["mm", "aten.mm", "aten.*", "*", "[bm]m"])
def test_an_op_is_a_name_or_a_pattern(read, op):
    assert read(f'allowed_ops = ["{op}"]').allows_op("aten.mm")


@pytest.mark.parametrize("number", ["10.000", '"10.000"'])
def test_a_dot_that_may_group_thousands_is_not_guessed_at(read, number):
    with pytest.raises(UsageError, match="could mean 10 or 10000"):
        read(f"max_run_flops = {number}")
    assert read("max_run_flops = 10.000e3").max_run_flops == 10_000


@pytest.mark.parametrize("value", ["10,000", "10^25", "\u201c1e25\u201d", "\xa01e25", "[1", ""])
@pytest.mark.parametrize("end", ["", "\r\n"])
def test_a_line_that_is_no_toml_is_quoted_with_advice(read, value, end):
    line = f"max_run_flops = {value}"
    with pytest.raises(UsageError, match="write numbers as 1e25") as raised:
        read(f'name = "a"\r\n{line}{end}')
    assert repr(line.rstrip())[:-1] in str(raised.value)
