"""Networks and reference bounds that the tests and the benchmark share."""

import json
from functools import cache

import numpy as np

from opledger.certify.translate import network_of
from opledger.graph.builder import Builder
from opledger.graph.files import load_model
from tests.graph.networks import shared

DENSE, CONVOLUTIONAL = "mnist_relu_3_50", "mnist_a_adv"
AUTO_LIRPA = {
    "ibp": "IBP",
    "crown-ibp": "CROWN-IBP",
    "deeppoly": "CROWN",
    "skippoly": "CROWN",
    "zonotope": "DeepZ_own_numpy",
}
CONSTRAINTFLOW = {
    "ibp": "ibp",
    "crown-ibp": "crownibp",
    "deeppoly": "deeppoly",
    "skippoly": "deeppoly_efficient",
    "zonotope": "zono",
    "zid": "zid",
}


@cache
def mnist():
    rows = np.loadtxt(shared("certify/mnist_test.csv"), delimiter=",")
    return rows[:, 1:] / 255, rows[:, 0].astype(np.int64)


@cache
def mnist_model(name):
    if name == DENSE:
        return load_model(shared(f"certify/{DENSE}.onnx"))
    import torch

    state = torch.load(shared(f"certify/{name}.pth"), map_location="cpu")
    b = Builder()
    w = {key: b.weight(key, value.numpy()) for key, value in state.items()}
    x = b.input("x", (1, 1, 28, 28))
    for n in "02":
        x = b.apply("relu", b.convolution(x, w[f"{n}.weight"], w[f"{n}.bias"], 2, 1))
    x = b.apply("relu", x.reshape(1, -1) @ w["5.weight"].permute(1, 0) + w["5.bias"])
    return b.model(x @ w["7.weight"].permute(1, 0) + w["7.bias"])


@cache
def mnist_network(name):
    return network_of(mnist_model(name))


def references(name):
    """Yields the tool, our method, the radius, the lower and upper margins, and the count."""
    found = json.loads(shared(f"certify/reference/{name}.json").read_text())
    for radius in sorted({case["eps"] for case in found["cases"]}):
        cases = [case["bounds"] for case in found["cases"] if case["eps"] == radius]
        for method, theirs in AUTO_LIRPA.items():
            if theirs in cases[0]:
                ends = (np.array([c[theirs][end] for c in cases]) for end in ("lower", "upper"))
                count = found["certified_counts"][f"{theirs} eps={radius}"]
                yield "auto_LiRPA", method, radius, *ends, count
    found = json.loads(shared("certify/reference/constraintflow.json").read_text())
    (found,) = (each for key, each in found["networks"].items() if name in key)
    for method, theirs in CONSTRAINTFLOW.items():
        case = found["certifiers"][theirs]
        ends = np.array(case["lower"]), np.array(case["upper"])
        yield "ConstraintFlow", method, found["eps"], *ends, case["certified"]


class Random(Builder):
    """Builds a network with random weights."""

    def __init__(self, seed, dtype="float32"):
        super().__init__()
        self.rng, self.dtype = np.random.default_rng(seed), dtype

    def start(self, *shape):
        return self.input("x", (1, *shape), self.dtype)

    def normal(self, *shape, scale=1.0):
        return self.weight("w", (self.rng.standard_normal(shape) * scale).astype(self.dtype))

    def relu(self, x):
        return self.apply("relu", x)

    def dense(self, x, size):
        x = x.reshape(1, -1)
        weights = self.normal(x.shape[1], size, scale=x.shape[1] ** -0.5)
        return x @ weights + self.normal(size, scale=0.1)

    def conv(self, x, filters, size, stride=1, padding=0):
        weights = self.normal(filters, x.shape[1], size, size, scale=x.shape[1] ** -0.5 / size)
        return self.convolution(x, weights, self.normal(filters, scale=0.1), stride, padding)


def dense(seed=0, widths=(6, 7, 5, 6), classes=3, dtype="float32"):
    b = Random(seed, dtype)
    x = b.start(widths[0])
    for width in widths[1:]:
        x = b.relu(b.dense(x, width))
    return b.model(b.dense(x, classes))


def convolutional(seed=0, shape=(1, 6, 6), filters=(2, 2), hidden=4, classes=3):
    b = Random(seed)
    x = (b.start(*shape) - 0.4) / 0.5
    for at, count in enumerate(filters):
        x = b.relu(b.conv(x, count, 3 - at % 2, 1 + at % 2, 1 - at % 2))
    return b.model(b.dense(b.relu(b.dense(x, hidden)), classes))


def residual(seed=0, shape=(1, 4, 4), filters=2, blocks=1, classes=3):
    b = Random(seed)
    x = b.relu(b.conv(b.start(*shape), filters, 1))
    for _ in range(blocks):
        x = b.relu(x + b.conv(b.relu(b.conv(x, filters, 3, 1, 1)), filters, 3, 1, 1))
    x = b.relu(b.conv(x, filters, 1, 2) + b.conv(x, filters, 3, 2, 1) + 0.2)
    return b.model(b.relu(b.dense(x, classes) + 0.5))


SMALL = {"dense": dense, "convolutional": convolutional, "residual": residual}
