"""Compiled certifiers against the interpreter, and what the compiler says of mistakes."""

import textwrap

import numpy as np
import pytest

from opledger.certify import Certifier, Linear, Symbolic
from opledger.certify.certifiers.deeppoly import DeepPoly, from_above, from_below
from opledger.certify.certifiers.ibp import Intervals, least, most
from opledger.certify.certifiers.zonotope import Zonotope
from opledger.certify.compiler import compile_certifier
from opledger.certify.compiler.ir import BATCH, ordered
from opledger.certify.language import SpecificationError
from opledger.certify.network import margin_matrices
from opledger.certify.plan import Plan
from opledger.certify.runtime.tape import Tape
from opledger.certify.specification import METHODS, built_in, from_file
from opledger.certify.translate import network_of
from opledger.errors import UsageError
from tests.certify import networks
from tests.certify.interpreter import interpret


class StopsEarly(DeepPoly):
    """Stops by depth, and at neurons whose bounds are tight already."""

    def affine(self, value):
        def until(neuron):
            return neuron.layer < self.layer - 3 or neuron.upper - neuron.lower < 0.2

        self.lower = value.substitute(from_below, until).map(least)
        self.upper = value.substitute(from_above, until).map(most)
        self.below = self.above = value


class Tightest(DeepPoly, Zonotope):
    def input(self, lower, upper):
        DeepPoly.input(self, lower, upper)
        Zonotope.input(self, lower, upper)

    def affine(self, value):
        Zonotope.affine(self, value)
        lower, upper = self.lower, self.upper
        DeepPoly.affine(self, value)
        self.lower, self.upper = max(lower, self.lower), min(upper, self.upper)

    def relu(self, x):
        Zonotope.relu(self, x)
        DeepPoly.relu(self, x)


class Nested(DeepPoly):
    """A map and a back-substitution inside others."""

    def affine(self, value):
        def floor(neuron, weight):
            bound = neuron.below.substitute(from_below).constant
            return weight * (bound if weight > 0 else neuron.above.map(most))

        def replace(neuron, weight):
            if weight > 0:
                return weight * neuron.above.substitute(from_above, lambda n: n.layer <= 1)
            return weight * neuron.below

        self.lower = value.map(floor)
        self.upper = value.substitute(replace).map(most)
        self.below = self.above = value


class Arbitrary(Certifier):
    """No bound at all: arithmetic that fits none of the rewrites, or only just."""

    other: float
    line: Linear
    form: Symbolic

    def input(self, lower, upper):
        self.lower, self.upper, self.other = lower, upper**2, 3
        self.line, self.form = 1, self.noise / 2 - lower

    def affine(self, value):
        self.other = value.map(lambda n, w: 0.1 + w * w) ** 2 / 50
        own = self.other
        self.line = value.map(lambda n, w: (n if abs(w) > own + n.lower else -n.line) * w) / 3
        self.form = value.map(lambda n, w: max(w, 0) * own * n.form + min(0, w) * self.noise)
        self.lower = value.map(lambda n, w: w * own * n.lower / (1 + abs(n.other)) - own * n.layer)
        self.lower = self.lower / 40 + self.form.map(lambda s, c: (c * s).constant + c / abs(c)) / 9
        kept = value.substitute(lambda n, w: w * n if abs(w) < 0.2 else w * n.line + value / 9)
        self.upper = (kept + 2 * self.line).map(lambda n, w: (abs(w) if w < 0 else 2 * w) / 9)

    def relu(self, x):
        self.lower = x.lower if x.lower and not x.upper > 1 else x.layer - self.layer
        self.upper = (1 - x).map(lambda n, w: w * n.upper * x.other)
        self.other, self.line, self.form = -x.other, x - x.line, x.form + self.noise


CERTIFIERS = {method: built_in(method).certifier for method in METHODS} | {
    each.__name__: each for each in (StopsEarly, Tightest, Nested, Arbitrary)
}


def compare(certifier, network, seed, inputs=1):
    rng = np.random.default_rng(seed)
    points = rng.random((2, network.layers[0].size))
    lower, upper, labels = points - 0.1, points + 0.1, rng.integers(network.classes, size=2)
    plan = Plan(compile_certifier(certifier), network, rounding=False)
    ends = [plan.bound(end, n) for n in range(len(network.layers)) for end in ("lower", "upper")]
    margins = margin_matrices(labels, network.classes)
    found = Tape(plan.inputs, ends)(lower[..., None], upper[..., None], margins)
    for at in range(2 - inputs, 2):
        expected = interpret(certifier, network, lower[at], upper[at], labels[at])
        for ours, theirs in zip(found, (end for pair in expected for end in pair), strict=True):
            assert np.isfinite(theirs).all()
            np.testing.assert_allclose(ours[at, :, 0], theirs, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", CERTIFIERS)
def test_every_bound_equals_the_interpreters_on_a_dense_network(name):
    compare(CERTIFIERS[name], network_of(networks.dense(widths=(5, 4, 5, 4))), 0, inputs=2)


@pytest.mark.parametrize("name", [name for name in CERTIFIERS if name != "Nested"])
@pytest.mark.parametrize("kind", ["convolutional", "residual"])
def test_every_bound_equals_the_interpreters_with_convolutions(name, kind):
    small = {"convolutional": {"shape": (1, 4, 5)}, "residual": {"shape": (1, 2, 4)}}[kind]
    compare(CERTIFIERS[name], network_of(networks.SMALL[kind](**small)), 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_every_bound_equals_the_interpreters_with_wider_images(name):
    compare(CERTIFIERS[name], network_of(networks.residual(2, (1, 7, 6), blocks=2)), 2)


def random_term(rng, depth, linear):
    """The text of a function of a neuron `n`, its weight `w`, and `own`, the outer neuron's."""
    if not depth:
        numbers = ("w", "w", "abs(w)", "n.lower", "n.upper", "own", "0", "1", "-2", "n.layer")
        return rng.choice(("n", "n.below", "n.above", "value", "0 * n") if linear else numbers)
    forms = ["{a} + {b}", "{a} - {b}", "{a} * {x}", "w * {a}", "-{a}", "{a} / (2 + abs({x}))"]
    forms += [f"{{a}} if {test} else {{b}}" for test in ("w > 0", "w <= 0", "{x} > 0.05 + {y}")]
    forms += [] if linear else ["max({a}, {b})", "min({a}, 0)", "abs({a})"]
    kinds = {"a": linear, "b": linear, "x": False, "y": False}
    parts = {key: random_term(rng, rng.integers(depth), kind) for key, kind in kinds.items()}
    return f"({rng.choice(forms).format(**parts)})"


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 1000), marks=pytest.mark.slow)], ids=len
)
def test_random_specifications_equal_the_interpreter(seeds):
    network = network_of(networks.dense(widths=(3, 3), classes=2))
    for seed in seeds:
        rng = np.random.default_rng(seed)
        number, line, step = (
            eval(f"lambda own, value: lambda n, w: {random_term(rng, 4, linear)}")
            for linear in (False, True, True)
        )

        class Random(DeepPoly):
            def affine(self, value, number=number, line=line, step=step):
                own = value.map(least)
                self.lower = value.map(number(own, value))
                self.below, self.above = value.map(line(own, value)), value
                self.upper = value.substitute(step(own, value)).map(most)

        compare(Random, network, seed)


def rewritten(certifier, rule):
    return ordered(compile_certifier(certifier).rules[rule].values())


@pytest.mark.parametrize("name", CERTIFIERS)
def test_every_sum_becomes_a_matrix_product_of_at_most_two_axes(name):
    program = compile_certifier(CERTIFIERS[name])
    assert "sum" in {value.op for value in ordered(program.stages["lowered"]["affine"].values())}
    values = rewritten(CERTIFIERS[name], "affine")
    assert "sum" not in {value.op for value in values}
    assert max(len(value.axes) for value in values) == 2


def test_lower_and_upper_bounds_share_their_products():
    assert [value.op for value in rewritten(Intervals, "affine")].count("matmul") == 2


def test_values_have_their_smallest_shape_and_invariants_leave_the_loop():
    (size,) = (value for value in rewritten(Intervals, "affine") if value.op == "absolute")
    assert BATCH not in size.frames
    for value in rewritten(DeepPoly, "affine"):
        if value.op == "matmul":
            assert [each.step is None for each in value.operands] == [False, True]


def test_work_that_no_field_needs_is_dropped():
    class Wasteful(Intervals):
        def affine(self, value):
            super().affine(value)
            self.lower += 0 * value.map(lambda n, w: w * w)

    assert "multiply(%2, %2)" in str(compile_certifier(Wasteful))
    assert set(rewritten(Wasteful, "affine")) == set(rewritten(Intervals, "affine"))


HEAD = """\
import math
from opledger.certify import Certifier, Linear, Symbolic
from opledger.certify.certifiers.deeppoly import DeepPoly, from_below
class Mine(DeepPoly):
"""
RELU = "def relu(self, x):\n    super().relu(x)\n    "
AFFINE = "def affine(self, value):\n    super().affine(value)\n    "
MISTAKES = {
    "syntax": ("def relu(self, x) :: # here", "invalid syntax"),
    "name": (RELU + "self.lower = lowr # here", "lowr"),
    "read": (RELU + "self.lower = x.lowr # here", "no 'lowr'. It has layer, lower"),
    "write": (RELU + "self.lowr = 0 # here", "not among the annotated fields"),
    "kind": (RELU + "self.lower = x # here", "must be a number, and is a linear"),
    "none": (RELU + "self.below = None # here", "and is None"),
    "square": (RELU + "self.below = x * x # here", "A factor of a linear expression"),
    "mixed": (RELU + "self.below = x + self.noise # here", "is a symbolic expression"),
    "compare": (RELU + "if x > 0: pass # here", "Only numbers can be compared"),
    "math": (RELU + "self.lower = math.exp(x.lower) # here", "not known until"),
    "branch": (RELU + "if x.lower > 3:\n        self.lower = x.nope # here", "no 'nope'"),
    "endless": (RELU + "while self.lower < 1: self.lower += 1 # here", "fixed number of rounds"),
    "unset": ("def relu(self, x): # here\n    self.lower = 0", "must set self.upper"),
    "arity": ("def relu(self): # here\n    pass", "positional argument"),
    "helper": ("def relax(self, *given):\n    1 / 0 # here", "ZeroDivisionError"),
    "no return": (AFFINE + "def f(n, w): # here\n        w\n    value.map(f)", "and is None"),
    "replacement": (AFFINE + "value.substitute(lambda n, w: 'x') # here", "of type str"),
    "pairs": (
        AFFINE + "value.map(lambda n, w: n.below.map(lambda m, v: v * w)) # here",
        "every pair of neurons",
    ),
    "leak": (
        "def affine(self, value): # here\n    super().affine(value)\n"
        "    value.map(lambda n, w: setattr(self, 'lower', w) or 0)",
        "only by being returned",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_reported_at_its_line(name, tmp_path):
    body, problem = MISTAKES[name]
    source = HEAD + textwrap.indent(body, "    ") + "\n"
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(SpecificationError) as caught:
        compile_certifier(from_file(str(tmp_path / "mine.py")).certifier)
    line = source[: source.index("# here")].count("\n") + 1
    assert f"mine.py, line {line}: " in str(caught.value)
    assert problem in str(caught.value)
    assert str(caught.value).endswith("# here")


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("", "must define one subclass"),
        (HEAD + "    pass\nclass Other(DeepPoly): pass", "and has 2"),
        (HEAD + "    extra: str", "line 4: The field 'extra' has the wrong annotation"),
        (HEAD + "    layer: float", "line 4: A field cannot be named 'layer'"),
        (HEAD.replace("(DeepPoly)", "(Certifier)") + "    pass", "line 4: Mine needs a method"),
        ("\nraise SystemExit(0)", "line 2: SystemExit"),
        ("\0", "null bytes"),
    ],
)
def test_a_file_without_one_whole_certifier_is_refused(source, problem, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UsageError, match=problem):
        from_file(str(tmp_path / "mine.py"))
