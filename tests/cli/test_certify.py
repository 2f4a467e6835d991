"""`opledger certify`."""

import re
from pathlib import Path

import numpy as np
import pytest
from blake3 import blake3

from opledger.audit import History
from opledger.certify.specification import METHODS
from opledger.storage.robustness import robustness_of
from opledger.storage.store import Store
from tests.commands import opledger
from tests.graph.networks import Onnx

DOCS = Path(__file__).parents[2] / "docs" / "certifiers.md"
ARGUMENTS = ("m.onnx", "--inputs", "x.npy", "--labels", "y.npy", "--eps", "0.1")
UNSOUND = """\
from opledger.certify.certifiers.ibp import Intervals, least

class Hopeful(Intervals):
    def affine(self, value):
        super().affine(value)
        self.upper = value.map(least)
"""


@pytest.fixture(autouse=True)
def files(folder):
    """A model that picks the larger of two numbers, and inputs with each outcome."""
    m = Onnx(x=("N", 2))
    same = np.eye(2, dtype=np.float32)
    m.save("m.onnx", m("MatMul", m("Relu", m("MatMul", "x", m.constant(same))), m.constant(same)))
    np.save("x.npy", np.float32([[1, 0], [0.55, 0.45], [0.2, 0.8]]))
    np.save("y.npy", [0, 0, 0])


def certify(*more):
    return opledger("certify", *ARGUMENTS, *more)


def test_each_input_gets_its_outcome():
    result = certify()
    assert result.status == 0
    lines = result.out.splitlines()
    assert [line.split("  ")[-1] for line in lines[1:4]] == [
        "certified",
        "not certified",
        "misclassified",
    ]
    assert "1 of 3 inputs certified at radius 0.1, by deeppoly." in lines[-1]
    found = certify("--json", "--method", "zonotope", "--clip", "0", "1").json
    assert found["certified"] == [True, False, False]
    assert found["predictions"] == [0, 0, 1]
    assert found["margins"] == pytest.approx([0.8, -0.1, None], abs=1e-4)
    assert (found["method"], found["custom"], found["clip"]) == ("zonotope", False, [0, 1])


def test_clipping_narrows_the_box_and_takes_a_negative_end():
    np.save("x.npy", np.float32([[0.6, 0.1]] * 3))
    assert not any(certify("--json", "--eps", "0.3", "--clip", "-1", "1").json["certified"])
    np.save("x.npy", np.float32([[0.1, 0.1]] * 3))
    assert certify("--clip", "0", "0.1").status == 0


@pytest.mark.parametrize(
    "inputs",
    [
        np.array([[1, 0]] * 3, np.uint8),
        np.asfortranarray([[1.0, 0.0]] * 3),
        np.array([[[1, 0]]] * 3, ">f2"),
    ],
)
def test_inputs_and_labels_may_be_saved_in_any_usual_way(inputs):
    np.save("x.npy", inputs)
    np.save("y.npy", np.zeros((3, 1), np.float32))
    assert certify("--json").json["certified"] == [True] * 3


def test_one_input_needs_no_batch_and_all_may_be_misclassified():
    np.save("x.npy", [1.0, 0.0])
    np.save("y.npy", 1)
    assert certify("--json").json["outcomes"] == ["misclassified"]


@pytest.mark.parametrize(
    ("name", "array", "problem"),
    [
        ("x", np.zeros((3, 5)), "the model takes [N, 2]"),
        ("x", np.zeros((0, 2)), "There are no inputs"),
        ("x", np.array([[0, 0], [0, np.nan], [0, 0]]), "Input 1 holds a value that is not finite"),
        ("x", np.full((3, 2), 255), "not within the range to clip to"),
        ("x", np.zeros((3, 2), complex), "must be real numbers"),
        ("x", np.array([{}, {}]), "not an array of numbers"),
        ("y", np.eye(3, 2), "one class number for each of the 3 inputs"),
        ("y", np.array([0, 2, 0]), "Label 1 is 2"),
        ("y", np.array([0, 0, -1]), "Label 2 is -1"),
        ("y", np.array([0.5, 0, 0]), "Label 0 is 0.5"),
    ],
)
def test_bad_arrays_are_refused(name, array, problem):
    np.save(name, array)
    result = certify("--clip", "0", "1")
    assert (result.status, result.out) == (2, "")
    assert problem in result.err


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (("--eps", "-1"), "The radius must be"),
        (("--eps", "nan"), "The radius must be"),
        (("--clip", "1", "0"), "from low to high"),
        (("--method", "magic"), "Choose from crown-ibp, deeppoly, ibp"),
        (("--method", "ibp", "--spec", "mine.py"), "not both"),
        (("--spec", "absent.py"), "absent.py cannot be read"),
        (("--inputs", "m.onnx"), "m.onnx is not an array"),
        (("--weights", "x.npy"), "x.npy cannot be read as a state dict"),
    ],
)
def test_bad_options_are_refused(options, problem):
    result = certify(*options)
    assert (result.status, result.out) == (2, "")
    assert problem in result.err


def test_the_help_names_every_method():
    words = re.findall(r"[\w-]+", opledger("certify", "--help").out)
    assert set(METHODS) <= set(words)


def test_the_stages_are_shown_without_a_model():
    result = opledger("certify", "--show-ir", "--method", "ibp")
    stages = re.findall(r"^(\w+) affine:", result.out, re.MULTILINE)
    assert stages == ["traced", "lowered", "shaped", "rewritten"]
    assert "[batch, neuron, previous]" in result.out
    assert "matmul" in certify("--show-ir", "--json").json["ir"]
    assert "needs MODEL, --inputs, --labels, --eps" in opledger("certify").err


def test_the_certifier_in_the_docs_runs_and_is_labelled_as_custom():
    (source,) = (
        s for s in re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.S) if "class" in s
    )
    Path("mine.py").write_bytes(
        b"\xef\xbb\xbf" + f"print(1)\n{source}".replace("\n", "\r\n").encode()
    )
    found = certify("--spec", "mine.py", "--json").json
    assert (found["certified"], found["custom"]) == ([True, False, False], True)
    assert found["specification"]["digest"] == blake3(Path("mine.py").read_bytes()).hexdigest()
    assert "the custom certifier mine.py, which may be unsound" in certify("--spec", "mine.py").out


def test_the_python_in_the_docs_runs():
    source = re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.S)[-1]
    exec(source, names := {"inputs": np.load("x.npy"), "labels": np.load("y.npy")})
    assert names["lower"][:, 0] == pytest.approx([0.8, -0.1, -0.8])


def test_an_unsound_certifier_is_refused_with_its_counterexample(folder, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    Path("mine.py").write_text(UNSOUND)
    result = certify("--spec", "mine.py", "--ledger", "ledger")
    assert (result.status, result.out) == (2, "")
    assert "mine.py is unsound" in result.err
    assert not Store("ledger").runs()
    found = certify("--spec", "mine.py", "--json").json["counterexample"]
    assert found["point"][found["neuron"]] == found["value"] > found["upper"]
    assert np.load(re.search(r"in (\S+\.npy)", result.err)[1]).tolist() == found["point"]


def test_a_rule_that_exits_is_an_error_at_its_line():
    Path("mine.py").write_text(UNSOUND.replace("self.upper = value.map(least)", "raise SystemExit"))
    result = certify("--spec", "mine.py")
    assert (result.status, result.out) == (2, "")
    assert "mine.py, line 6" in result.err


def test_the_stated_radius_is_not_rounded_up():
    assert "at radius 0.00784313725," in certify("--eps", "0.00784313725").out


def test_a_signed_result_is_bound_to_its_files_and_verifies():
    run = certify("--ledger", "ledger", "--json").json["run"]
    signed = robustness_of(History(Store("ledger")).read([run]).runs[run].opening)
    for file in (signed.graph, *signed.weights, signed.inputs, signed.labels):
        assert file.digest == blake3(Path(file.name).read_bytes()).hexdigest()
    assert signed.counts == {"certified": 1, "not-certified": 1, "misclassified": 1}
    assert signed.is_about([signed.graph])
    assert not signed.is_about([signed.inputs])
    assert opledger("verify", "ledger").status == 0
    (opening,) = (
        p for p in Path("ledger").rglob("*") if p.is_file() and b"x.npy" in p.read_bytes()
    )
    opening.chmod(0o600)
    opening.write_bytes(opening.read_bytes().replace(b"x.npy", b"z.npy"))
    assert opledger("verify", "ledger").status == 1
