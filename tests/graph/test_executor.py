import random
import tracemalloc
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from opledger.errors import UsageError
from opledger.graph import TensorSpec, count, recording
from opledger.graph.builder import Builder
from opledger.graph.dag import Graph
from opledger.graph.executor import Executor
from opledger.graph.executor.fusion import name_of
from opledger.graph.operators import NUMPY, OPERATORS, bind
from opledger.graph.profile import profile
from opledger.graph.table import find_rule
from tests.graph.networks import normal, random_inputs, transformer_block

MOVES = [
    lambda b, x, y: x + y,
    lambda b, x, y: x * y,
    lambda b, x, y: x @ y,
    lambda b, x, y: x @ y + x,
    lambda b, x, y: b.gelu(y + x @ y),
    lambda b, x, y: b.softmax(x * 0.5, 0),
    lambda b, x, y: b.softmax(x @ y / 3.0) @ y,
    lambda b, x, y: b.softmax(x @ y * y) @ x,
    lambda b, x, y: b.attention(x, y, x, causal=True) + y,
    lambda b, x, y: b.layer_norm(x),
    lambda b, x, y: x.permute(2, 0, 1),
    lambda b, x, y: x.reshape(-1).reshape(4, 4, 4),
    lambda b, x, y: b.apply("narrow", b.apply("cat", [x, y], dim=1), dim=1, start=2, length=4),
]


def random_graph(seed):
    rng, b = random.Random(seed), Builder()
    values = [b.input(name, (4, 4, 4), "float64") for name in "xy"]
    for _ in range(14):
        values.append(rng.choice(MOVES)(b, *rng.choices(values[-5:], k=2)))
    return b.graph(values[-1], *rng.choices(values, k=3))


def by_reference(graph, inputs):
    values = dict(inputs)
    for call in (bind(node, graph.specs) for node in graph.nodes):
        operands = call.gather(values.__getitem__)
        values[call.block] = call.operator.reference(*operands, **call.parameters)
    return [values[block] for block in graph.outputs]


class Listener:
    def __init__(self):
        self.entered, self.ops, self.left = 0, [], []

    def enter(self, array, spec):
        assert array.shape == spec.shape
        self.entered += 1
        return -self.entered

    def op(self, form, inputs):
        self.ops.append((form, inputs))
        return len(self.ops)

    def leave(self, array, block):
        self.left.append(block)


@pytest.mark.parametrize("seed", range(60))
def test_any_plan_gives_the_reference_outputs_in_memory_that_the_caller_owns(seed):
    graph, rng = random_graph(seed), np.random.default_rng(seed)
    inputs, later = ({name: rng.uniform(-0.6, 0.6, (4, 4, 4)) for name in "xy"} for _ in range(2))
    expected = by_reference(graph, {name: array.copy() for name, array in inputs.items()})
    for options in ({}, {"fuse": False}, *({"machine": replace(NUMPY, tile=t)} for t in (2, None))):
        executor = Executor(graph, **options)
        outputs = executor(inputs)
        executor(later)
        for at, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
            np.testing.assert_allclose(actual, wanted, 1e-7, 1e-9 * abs(wanted).max())
            assert not any(np.shares_memory(actual, o) for o in (*inputs.values(), *outputs[:at]))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda b, x: [x @ x + x], ["matmul+add"]),
        (lambda b, x: [b.gelu(x + x @ x)], ["matmul+add+gelu"]),
        (lambda b, x: [b.softmax(x * x)], ["mul+softmax"]),
        (lambda b, x: [b.attention(x, x, x) + x], ["scaled_dot_product_attention+add"]),
        (lambda b, x: [b.softmax(x @ x * 0.5) @ x], ["full", "matmul+mul+softmax+matmul"]),
        (lambda b, x: [x @ b.softmax(x @ x * 0.5)], ["matmul", "full", "mul+softmax", "matmul"]),
        (lambda b, x: [x @ x + x @ x], ["matmul", "matmul+add"]),
        (lambda b, x: [(y := x @ x) + x, y], ["matmul", "add"]),
        (lambda b, x: [(y := x @ x) + y], ["matmul", "add"]),
        (lambda b, x: [x @ x + b.input("wider", (2, 3, 3))], ["matmul", "add"]),
    ],
)
def test_ops_are_fused_unless_something_else_needs_the_result_between_them(build, expected):
    b = Builder()
    graph = b.graph(*build(b, b.input("x", (3, 3))))
    assert [name_of(chain) for chain in Executor(graph).chains] == expected


def test_a_shared_node_is_computed_once():
    class Counting:
        products = 0

        def __getattr__(self, name):
            self.products += name == "matmul"
            return getattr(np, name)

    b = Builder()
    x = b.input("x", (3, 3))
    shared, xp = x @ x, Counting()
    Executor(b.graph(shared + x, b.gelu(shared)), machine=replace(NUMPY, xp=xp))(
        x=np.eye(3, dtype="f")
    )
    assert xp.products == 1


def test_a_chain_of_any_length_needs_two_buffers():
    b = Builder()
    y = b.input("x", (256,))
    for _ in range(20):
        y = b.apply("tanh", y)
    assert Executor(b.graph(y)).layout.size == 2 * 1024
    assert Executor(b.graph(y), reuse=False).layout.size == 19 * 1024


def test_a_block_takes_under_half_the_memory_of_keeping_every_result():
    model = transformer_block(2, 256, 128, 4)
    peaks = []
    for plain in (False, True):
        tracemalloc.start()
        Executor(*model, fuse=not plain, reuse=not plain)(random_inputs(model))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] < peaks[1] / 2


def test_a_recorder_hears_the_same_ops_and_flops_fused_or_not():
    model = transformer_block(1, 5, 8, 2)
    fused, plain = Listener(), Listener()
    Executor(*model, recorder=fused)(random_inputs(model))
    Executor(*model, recorder=plain, fuse=False)(random_inputs(model))
    assert fused.ops == plain.ops
    assert sum(count(form).flops for form, _ in fused.ops) == profile(model.graph).flops
    assert fused.left == [len(model.graph.nodes)]


def test_the_active_recorder_is_found_on_each_run_and_meets_each_weight_once(monkeypatch):
    model = transformer_block(1, 5, 8, 2)
    executor = Executor(*model)
    for active in (None, listener := Listener(), listener):
        monkeypatch.setattr(recording, "active", active)
        executor(random_inputs(model))
    assert len(listener.ops) == 2 * len(model.graph.nodes)
    assert listener.entered == len(model.weights) + 2


def test_every_runnable_op_has_a_flop_formula():
    assert [op for op in OPERATORS if find_rule(op) is None] == []


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "'x' was not given"),
        ({"x": np.zeros(3, "f"), "y": np.zeros(3, "f")}, "no input 'y'"),
        ({"x": np.zeros(4, "f")}, r"must be float32\[3\], not float32\[4\]"),
        ({"x": np.zeros(3)}, r"not float64\[3\]"),
    ],
)
def test_wrong_inputs_are_named(inputs, message):
    b = Builder()
    with pytest.raises(UsageError, match=message):
        Executor(b.graph(b.gelu(b.input("x", (3,)))))(inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"op": "aten.fft"}, "does not have this op"),
        ({"results": (TensorSpec("float32", (4,)),)}, r"its result is float32\[3\]"),
        ({"inputs": ()}, "not the operands"),
        ({"attributes": {"alpha": 2}}, "no parameter 'alpha'"),
    ],
)
def test_a_node_that_cannot_run_is_named_before_anything_does(change, message):
    b = Builder()
    graph = b.graph(b.apply("relu", b.input("x", (3,)), name="mine"))
    altered = Graph(graph.inputs, (msgspec.structs.replace(graph.nodes[0], **change),), ("mine",))
    with pytest.raises(UsageError, match=f"'mine' .*{message}"):
        Executor(altered)


def test_gelu_stays_within_two_epsilons_of_its_input_at_every_scale():
    x = normal(np.random.default_rng(0), 20, 5000) * np.logspace(-6, 3, 20, dtype="f")[:, None]
    b = Builder()
    graph = b.graph(b.gelu(b.input("x", x.shape)))
    error = abs(Executor(graph)(x=x)[0] - by_reference(graph, {"x": x.astype("d")})[0])
    assert (error <= 2 * 2.0**-23 * abs(x)).all()


@pytest.mark.parametrize("tile", [1, None])
@pytest.mark.parametrize("ordinary", [0, 5])
@pytest.mark.parametrize("spelled_out", [False, True])
@pytest.mark.parametrize(
    ("scores", "values", "expected"),
    [
        ((25, 25), (1e30, 1e30), 1e30),
        ((0, 0), (3e38, 3e38), 3e38),
        ((88.5, 88.5), (1e-3, 1e-3), 1e-3),
        ((-13, -13), (1e-37, 1e-37), 1e-37),
        ((-13, -100), (0, 1e38), 1e38 * np.exp(-87)),
    ],
)
def test_attention_is_right_at_the_ends_of_the_range(
    scores, values, expected, spelled_out, ordinary, tile
):
    b = Builder()
    q = b.weight("q", np.float32([[0]] * ordinary + [[1]]))
    k, v = (b.weight("w", np.float32(each)[:, None]) for each in (scores, values))
    y = b.softmax(q @ k.permute(1, 0) * 1.0) @ v if spelled_out else b.attention(q, k, v)
    (actual,) = Executor(*b.model(y), machine=replace(NUMPY, tile=tile))()
    np.testing.assert_allclose(actual[:, 0], [np.mean(values)] * ordinary + [expected], 1e-6)
