"""Checkpoints in safetensors, and in formats that the script declares."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from safetensors import safe_open as imported_earlier

import opledger
from opledger.errors import UsageError
from tests.commands import script

MM = 2 * 16 * 16 * 16


def product():
    return torch.randn(16, 16) @ torch.randn(16, 16)


def opened(open_, read):
    with open_("x.safetensors", framework="pt") as file:
        assert file.keys() == ["w"]
        return read(file)


SAVES = {
    "file": lambda value: safetensors.torch.save_file({"w": value}, "x.safetensors"),
    "bytes": lambda value: Path("x.safetensors").write_bytes(safetensors.torch.save({"w": value})),
}
LOADS = {
    "file": lambda: safetensors.torch.load_file("x.safetensors")["w"],
    "bytes": lambda: safetensors.torch.load(Path("x.safetensors").read_bytes())["w"],
    "tensor": lambda: opened(imported_earlier, lambda file: file.get_tensor("w")),
    "slice": lambda: opened(safetensors.safe_open, lambda file: file.get_slice("w")[:, 2:12]),
    "torch.load": lambda: torch.load("x.safetensors")["w"],
}


@pytest.mark.parametrize(("save", "load"), [*(("file", load) for load in LOADS), ("bytes", "file")])
def test_safetensors_carry_lineage(recorded, save, load):
    with recorded() as first:
        SAVES[save](product())
    with recorded() as second:
        torch.save(LOADS[load]().sin(), "y.pt")
    assert [saved.path for saved in first.session.checkpoints] == ["x.safetensors"]
    assert (second.lineages, second.gaps) == ([MM], set())
    assert isinstance(safetensors.safe_open, type)


def test_a_safetensors_file_holds_only_the_bytes_of_a_view(recorded):
    with recorded() as run:
        both = torch.zeros(2, 16, 16)
        both[0], both[1] = product(), product()
        SAVES["file"](both[0])
        opened(safetensors.safe_open, lambda file: file.metadata())
    assert (run.lineages, run.rows("op = 'opledger.load'")) == ([MM], [])


def test_a_library_whose_own_import_is_the_first_of_torch_is_hooked(folder):
    text = """
        import opledger

        with opledger.record() as run:
            from safetensors.torch import save_file
            import torch

            save_file({"w": torch.ones(2, 2) @ torch.ones(2, 2)}, "x.safetensors")
        print(run.checkpoints[0].lineage.total)
    """
    assert subprocess.check_output([sys.executable, script(folder, text)]) == b"16\n"


def test_the_array_example_counts_its_training(folder):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/arrays.py"))
    assert example["saved"].lineage._asdict() == {
        "tensor_math": 50 * 2 * (2 * 512 * 64),
        "elementwise": 50 * (512 + 64),
        "reduction": 0,
    }
    assert (example["run"].ok, [gap.code for gap in example["run"].gaps]) == (True, ["unsampled"])


def test_views_of_an_array_share_its_blocks_byte_by_byte(recorded):
    with recorded() as run:
        buffer = np.zeros((4, 4))
        opledger.declare("zeros", [], buffer)
        for row in range(3):
            opledger.declare("fill_row", [], buffer[row], flops=10**row)
        for view in (buffer[1], buffer[1:3, 1], buffer[::-1][2:], buffer.T, buffer[3]):
            np.save("x.npy", view)
            opledger.checkpoint("x.npy", view)
    assert run.lineages == [10, 110, 11, 111, 0]


def test_a_declared_folder_is_one_checkpoint_and_a_declared_load_inherits(recorded):
    arrays = {"a": np.ones(4), "b": np.zeros(4)}
    Path("model").mkdir()
    with recorded() as first:
        opledger.declare("train", [], arrays, flops=700)
        for name, array in arrays.items():
            np.save(f"model/{name}", array)
        opledger.checkpoint("model", arrays)
    with recorded() as second:
        opledger.load("model/a.npy", loaded := np.load("model/a.npy"))
        opledger.declare("mylib.mystery", {"x": loaded}, tensor := torch.from_numpy(loaded + 1))
        torch.save(tensor, "y.pt")
    (saved,) = first.session.checkpoints
    assert (saved.path, [file.name for file in saved.files]) == ("model", ["a.npy", "b.npy"])
    assert (second.lineages, second.gaps) == ([700], {("opaque-op", "mylib.mystery")})


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: opledger.declare("add", [1.5], np.ones(1)), "not a float"),
        (lambda: opledger.declare("op", [], np.ones(1), flops=-1), "from 0"),
        (lambda: opledger.declare("op", [], np.ones(1), flops=5, category="movement"), "no FLOPs"),
        (lambda: opledger.checkpoint("weights", np.ones(1)), "weights does not exist"),
    ],
)
def test_a_wrong_declaration_is_refused_even_when_nothing_records(folder, call, cause):
    with pytest.raises(UsageError, match=cause):
        call()


def test_safe_open_stays_a_class(recorded):
    with recorded():
        SAVES["file"](product())
        assert isinstance(
            safetensors.safe_open("x.safetensors", "pt"), safetensors.safe_open | None
        )
