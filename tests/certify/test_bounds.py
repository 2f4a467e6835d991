"""The certifiers' bounds: against other tools', against samples, and under rounding."""

import numpy as np
import pytest

from opledger.certify.certification import Margins, certify
from opledger.certify.certifiers.deeppoly import DeepPoly
from opledger.certify.certifiers.zonotope import Zonotope
from opledger.certify.compiler import compile_certifier
from opledger.certify.evaluation import Evaluation
from opledger.certify.examples import examples_for
from opledger.certify.network import margin_matrices
from opledger.certify.sampling import find_counterexample
from opledger.certify.specification import METHODS, built_in
from opledger.certify.translate import network_of
from opledger.errors import UsageError
from opledger.graph.builder import Builder
from opledger.graph.executor import Executor
from opledger.storage.robustness import Outcome
from tests.certify import networks

TOLERANCES = {"auto_LiRPA": 1e-6, "ConstraintFlow": 1e-3}
BOTH = ("lower", "upper")


def program(method):
    return compile_certifier(built_in(method).certifier)


def random_examples(network, count, radius):
    points = np.random.default_rng(0).random((count, *network.shape), np.float32)
    scores = Evaluation(network).scores(points.reshape(count, -1, 1))[0]
    return examples_for(network, points, scores[..., 0].argmax(1), radius)


@pytest.mark.parametrize("name", [networks.DENSE, networks.CONVOLUTIONAL])
def test_bounds_and_counts_equal_the_references(name):
    network, (points, labels) = networks.mnist_network(name), networks.mnist()
    cases = list(networks.references(name))
    assert {method for _, method, *_ in cases} == set(METHODS)
    for tool, method, radius, lower, upper, count in cases:
        examples = examples_for(network, points[: len(lower)], labels[: len(lower)], radius, (0, 1))
        found = Margins(program(method), network, BOTH, rounding=False)(examples)
        assert abs(found - [lower, upper]).max() < TOLERANCES[tool], (tool, method)
        decisions = certify(program(method), network, examples)
        assert [each.outcome for each in decisions].count(Outcome.CERTIFIED) == count


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", networks.SMALL)
def test_no_sample_falls_outside_the_bounds(kind, method):
    model = networks.SMALL[kind]()
    network, run = network_of(model), Executor(*model)
    for radius in (0, 0.1):
        examples = random_examples(network, 2, radius)
        assert find_counterexample(program(method), network, examples) is None
        lower, upper = Margins(program(method), network, BOTH)(examples)
        # The float32 model itself, at corners of the box that float32 can hold.
        for at, margins in enumerate(margin_matrices(examples.labels, network.classes)):
            for signs in np.random.default_rng(0).choice([-1, 1], (5, 1, *network.shape)):
                point = examples.points[at].reshape(signs.shape) + signs * radius * 0.99999
                values = margins @ run(x=point.astype(np.float32))[0][0]
                assert (lower[at] <= values).all()
                assert (values <= upper[at]).all()


def test_gradients_equal_differences():
    network = network_of(networks.residual())
    evaluation, rng = Evaluation(network), np.random.default_rng(0)
    point, direction = rng.random((1, 16, 1)), rng.normal(size=(1, 1, 3))
    moved = direction @ evaluation.scores(point + 1e-7 * np.eye(16)[:, :, None])[0]
    expected = (moved - direction @ evaluation.scores(point)[0]).ravel() / 1e-7
    assert abs(expected).max() > 1e-3
    assert np.allclose(evaluation.gradient(point, direction)[0].ravel(), expected, atol=1e-6)


class NoIntercept(DeepPoly):
    def relax(self, lower, upper, below, above):
        super().relax(lower, upper, below, above)
        if lower < 0 < upper:
            self.above = upper / (upper - lower) * above


class NoNewNoise(Zonotope):
    def relu(self, x):
        super().relu(x)
        if x.lower < 0 < x.upper:
            self.form = x.upper / (x.upper - x.lower) * (x.form - x.lower / 2)


class SlightlyTight(DeepPoly):
    def affine(self, value):
        super().affine(value)
        if self.last:
            self.lower += 0.02 * (self.upper - self.lower)


@pytest.mark.parametrize("certifier", [NoIntercept, NoNewNoise, SlightlyTight])
def test_an_unsound_certifier_meets_a_true_counterexample(certifier):
    network, (points, labels) = networks.mnist_network(networks.DENSE), networks.mnist()
    examples = examples_for(network, points[:5], labels[:5], 0.03, (0, 1))
    found = find_counterexample(compile_certifier(certifier), network, examples)
    assert abs(found.point.ravel() - points[found.input]).max() <= found.radius + 1e-12
    values = Evaluation(network).layers(found.point.reshape(1, -1, 1))[found.layer][0]
    if found.kind == "margin":
        values = margin_matrices(labels, 10)[found.input] @ values
    assert values[found.neuron, 0] == pytest.approx(found.value)
    assert not found.lower <= found.value <= found.upper


def two_scores(dtype, first, second):
    """Of one input `x`: `x * weight + bias` for each pair, behind a ReLU."""
    b = Builder()
    weights, bias = (np.array(each, dtype) for each in zip(first, second, strict=True))
    y = b.input("x", (1, 1), dtype) @ b.weight("w", weights[None]) + b.weight("b", bias)
    return b.model(b.apply("relu", y))


def outcome(model, method, x=1.0):
    network = network_of(model)
    examples = examples_for(network, np.array([[x]]), np.array([0]), 0)
    return certify(program(method), network, examples)[0].outcome


@pytest.mark.parametrize("method", METHODS)
def test_a_margin_that_the_models_rounding_can_close_is_not_certified(method):
    single, double = (two_scores(dtype, (1, 2e-8), (1, 0)) for dtype in ("float32", "float64"))
    scores = Executor(*single)(x=np.ones((1, 1), np.float32))[0][0]
    assert scores[0] == scores[1]
    assert outcome(single, method) is Outcome.NOT_CERTIFIED
    assert outcome(double, method) is Outcome.CERTIFIED
    assert outcome(two_scores("float64", (1, 1e-15), (1, 0)), method) is Outcome.NOT_CERTIFIED
    assert outcome(two_scores("float32", (1, 1e-4), (1, 0)), method) is Outcome.CERTIFIED


@pytest.mark.parametrize("method", METHODS)
def test_a_model_that_may_overflow_or_underflow_is_not_certified(method):
    model = two_scores("float16", (4, 0), (2, 0))
    assert outcome(model, method, 100.0) is Outcome.CERTIFIED
    assert outcome(model, method, 40_000.0) is Outcome.NOT_CERTIFIED
    assert outcome(model, method, 1e-9) is Outcome.NOT_CERTIFIED


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("dtype", "factor", "weights", "x"),
    [
        ("float16", 1000, (2e-3, 1e-3), 100.0),
        ("float16", 1, (2e-3, 1e-3), 1e5),
        ("float32", 1e-30, (1e30, 0), 1e-20),
    ],
)
def test_overflow_and_underflow_before_a_product_are_seen(method, dtype, factor, weights, x):
    b = Builder()
    scaled = b.input("x", (1, 1), dtype) * factor
    model = b.model(scaled @ b.weight("w", np.array([weights], dtype)))
    with np.errstate(all="ignore"):
        scores = Executor(*model)(x=np.array([[x]], dtype))[0][0]
    assert not scores[0] > scores[1]
    assert outcome(model, method, x) is Outcome.NOT_CERTIFIED


def test_results_do_not_depend_on_batches_or_threads():
    network = network_of(networks.convolutional())
    examples, heard = random_examples(network, 150, 0.02), []
    margins = Margins(program("deeppoly"), network)
    together = margins(examples, heard.append, threads=3)
    alone = examples_for(network, examples.points[-1:], examples.labels[-1:], 0.02)
    assert np.allclose(together, margins(examples, threads=1), atol=1e-12)
    assert np.allclose(together[:, -1:], margins(alone), atol=1e-12)
    assert sum(heard) == 150
    assert len(heard) > 1


def test_a_method_that_cannot_fit_in_memory_is_refused_before_it_runs():
    b = networks.Random(0)
    x = b.relu(b.conv(b.start(1, 1024, 1024), 1, 1))
    network = network_of(b.model(b.relu(b.conv(x, 1, 1)).reshape(1, -1)))
    examples = examples_for(network, np.zeros((1, 1 << 20)), np.zeros(1), 0.1)
    with pytest.raises(UsageError, match="GiB for one input"):
        Margins(program("deeppoly"), network)(examples)
