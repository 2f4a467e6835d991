import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from opledger.cli import main
from opledger.graph import TensorSpec, files
from opledger.graph.builder import Builder
from opledger.graph.declaration import Declaration, Region, Step
from opledger.graph.files import load_graph, save
from opledger.graph.profile import profile
from tests.graph import logs
from tests.graph.networks import KNOWN_ANSWERS, LARGEST, Onnx, shared

ROOT = Path(__file__).parents[2]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["opledger", *map(str, args)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


def test_the_largest_shared_file_gives_its_known_answer_as_json(cli):
    pytest.importorskip("jaxlib")
    status, out, _ = cli("graph", shared(LARGEST), "--json")
    found = json.loads(out)
    calls = found["communication"]["stablehlo.all_reduce"]["calls"]
    assert (status, (found["flops_by_category"]["tensor_math"], calls)) == (
        0,
        KNOWN_ANSWERS[LARGEST],
    )
    assert found["flops"] == sum(found["flops_by_category"].values())


def test_a_converted_file_reports_the_same(cli, tmp_path):
    pytest.importorskip("onnx")
    m = Onnx(x=("batch", 3))
    m.save(tmp_path / "m.onnx", m("MatMul", "x", m.random(3, 1000)))
    first = cli("graph", "m.onnx", "--size", "batch=2", "-o", "m.graph")
    assert first == cli("graph", "m.graph")
    assert "tensor_math  12,000" in first[1]
    status, _, err = cli("graph", "m.onnx")
    assert (status, "--size batch=N" in err) == (2, True)


def test_an_opaque_op_is_a_gap_and_its_name_stays_text(cli):
    b = Builder()
    save(b.graph(*b.node("lib.\x1b[2J[red]", {}, [TensorSpec("f\n32", (1,))], "n")), "a.graph")
    status, out, _ = cli("graph", "a.graph")
    assert (status, "\x1b" in out) == (0, False)
    assert r"Gap [opaque-op] lib.\x1b[2J[red] has no FLOP formula" in out


@pytest.mark.parametrize("what", ["run", "checkpoint"])
def test_a_policy_holds_a_step_and_every_budget_to_its_limit(cli, what):
    b = Builder()
    step = Step(b.graph(b.input("x", (4,)) + 1.0))
    save(Declaration((step,), (Region("optimizer", 20),), 10**30, 300), "a.graph")
    for limit, codes in ((10**30 + 324, []), (10**30 + 323, [f"policy-{what}-flops"])):
        Path("p.toml").write_text(f'max_{what}_flops = "{limit}"')
        status, out, _ = cli("graph", "a.graph", "--policy", "p.toml", "--json")
        found = json.loads(out)
        assert [finding["code"] for finding in found["findings"]] == codes
        assert (status, found["unchecked"]) == (len(codes), [])


@pytest.mark.parametrize(
    ("given", "made", "allowed", "refused"),
    [
        ("int8", "int32", "int32", ["int8"]),
        ("int8", "int32", "int8", []),
        ("bfloat16", "float32", "bfloat16", []),
        ("bfloat16", "float32", "float32", ["bfloat16"]),
    ],
)
def test_a_graph_is_held_to_each_ops_largest_input_as_a_run_is(cli, given, made, allowed, refused):
    b = Builder()
    operands = {"self": b.input("a", (8, 2), given), "mat2": b.input("b", (2, 8), given)}
    save(b.graph(*b.node("aten.mm", operands, [TensorSpec(made, (8, 8))], "n")), "a.graph")
    Path("p.toml").write_text(f'allowed_dtypes = ["{allowed}"]')
    found = json.loads(cli("graph", "a.graph", "--policy", "p.toml", "--json")[1])
    messages = [finding["message"] for finding in found["findings"]]
    assert messages == [f"The dtype {dtype} is not allowed." for dtype in refused]


def test_an_approval_says_what_it_could_not_check(cli):
    b = Builder()
    graph = b.graph(*b.node("lib.secret", {}, [TensorSpec("float32", (1,))], "n"))
    save(graph, "plain.graph")
    save(Declaration.of(graph, outside=5), "declared.graph")
    Path("p.toml").write_text(rules := 'max_run_flops = 9\nallowed_dtypes = ["float32"]')
    status, out, _ = cli("graph", "plain.graph", "--policy", "p.toml")
    assert (status, "unchecked-limit" in out) == (1, True)
    Path("p.toml").write_text(f'{rules}\naccepted_gaps = ["opaque-op"]')
    opaque = "The FLOP limit, for ops that have no formula: lib.secret."
    budgeted = "allowed_dtypes, for work under a budget, whose ops are not declared."
    for file, unchecked in (("plain.graph", [opaque]), ("declared.graph", [opaque, budgeted])):
        found = json.loads(cli("graph", file, "--policy", "p.toml", "--json")[1])
        assert (found["ok"], found["unchecked"]) == (True, unchecked)
    status, out, _ = cli("graph", "plain.graph", "--policy", "p.toml")
    assert (status, f"Not checked: {opaque}" in out, "Approved in part" in out) == (0, True, True)


def graph_file(**node):
    node = {
        "name": "n",
        "op": "a.b",
        "args": {},
        "results": [],
        "inputs": [],
        "outputs": ["n"],
    } | node
    return json.dumps(
        {"opledger_graph": 1, "graph": {"inputs": [], "nodes": [node], "outputs": []}}
    )


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("absent.graph", None, [], "No such file"),
        ("a.txt", "", [], "not named like a graph file"),
        ("a.graph", "", [], "not an opledger graph"),
        ("a.graph", '{"x":' + "[" * 10_000, [], "not an opledger graph"),
        ("a.graph", '{"opledger_graph": 2}', [], "has format 2"),
        ("a.graph", '{"opledger_graph": 1}', [], "neither a graph nor"),
        ("a.graph", graph_file(inputs=["n"]), [], "is on a cycle"),
        ("a.graph", graph_file(args={"x": {"shape": 1}}), [], "Node 'n'"),
        ("a.graph", graph_file(results=[{"dtype": "f", "shape": [-1]}]), [], "impossible shape"),
        ("a.pt2", "not a zip", [], "not a .pt2 archive"),
        ("a.onnx", "not a model", [], "ONNX model"),
        ("a.onnx", "", [], "ONNX model"),
        ("a.graph", graph_file(), ["--size", "n"], "needs NAME=NUMBER"),
        ("a.graph", graph_file(), ["--size", "n=-1"], "needs a whole number"),
        ("a.graph", graph_file(), ["--size", "n=nan"], "needs a whole number"),
        ("a.graph", graph_file(), ["--size", "n=1"], "no symbolic size n"),
        ("a.graph", graph_file(), ["-o", "absent/b.graph"], "cannot be written"),
        ("a.graph", graph_file(), ["-o", "b.onnx"], "ends in .graph"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused_with_its_cause(cli, name, content, options, message):
    if name.endswith(".onnx"):
        pytest.importorskip("onnx")
    if content is not None:
        Path(name).write_text(content)
    status, out, err = cli("graph", name, *options, "--json")
    assert (status, out) == (2, "")
    assert message in err


def test_a_pipe_or_a_huge_file_is_refused_unread(cli):
    os.mkfifo("pipe.graph")
    assert "not a file" in cli("graph", "pipe.graph")[2]
    with open("huge.graph", "wb") as file:
        file.truncate(files.MAX_JSON + 1)
    assert "larger than the limit" in cli("graph", "huge.graph")[2]


def test_a_missing_parser_names_its_extra(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "opledger.graph.importers.onnx", raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "opledger[onnx]" in cli("graph", "a.onnx")[2]


def test_a_rehearsal_becomes_a_declaration_unless_its_ledger_is_damaged(cli, tmp_path):
    def rehearse():
        model = torch.nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(torch.randn(3, 4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    logs.record(tmp_path, rehearse)
    status, out, _ = cli("declare", "--outside", "1e25", "--json")
    found = json.loads(out)
    assert (status, found["outside"], found["flops_by_category"]["tensor_math"]) == (0, 10**25, 96)
    assert load_graph("step.graph").fingerprint == found["fingerprint"]
    assert "Outside the steps: 1.0000e+25 FLOPs" in cli("graph", "step.graph")[1]

    segment = next(tmp_path.glob("ledger/ops/*/*/*.arrow"))
    segment.unlink()
    status, _, err = cli("declare")
    assert (status, "is damaged" in err) == (2, True)


def test_the_example_runs(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, ROOT / "examples" / "static_graph.py"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert load_graph(tmp_path / "block.graph").outputs


def test_the_python_in_the_docs_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for snippet in re.findall(r"```python\n(.*?)```", (ROOT / "docs/graphs.md").read_text(), re.S):
        exec(snippet, {})
    assert profile(files.load_graph("planned.graph")).trains
