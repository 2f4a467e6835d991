"""Block-sparse tensors against dense arrays, on seeded random cases."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from opledger.certify.compiler.ir import ELEMENTWISE
from opledger.certify.runtime import blocks, sparse, tape
from opledger.certify.runtime.blocks import Constant, Dense, Diagonal, Kernel, Repeated, Scaled
from opledger.certify.runtime.lazy import expanded, known, pointwise, unknown
from opledger.certify.runtime.lazy import product as lazy_product
from opledger.certify.runtime.products import matmul
from opledger.certify.runtime.sparse import ALL, ANY, Sparse
from opledger.certify.runtime.tape import Tape
from opledger.certify.runtime.windows import Window
from opledger.graph.operators.machine import NUMPY, cupy_machine

BATCH = 3
KINDS = ("constant", "row", "column", "dense", "diagonal", "kernel", "varying", "scaled")
ARITY = {"negative": 1, "absolute": 1, "where": 3} | dict.fromkeys(
    ("add", "subtract", "multiply", "maximum", "minimum", "greater_equal", "not_equal"), 2
)


class Case:
    """Makes blocks together with the arrays that they stand for, which it works out by itself."""

    def __init__(self, seed, machine=NUMPY):
        self.rng, self.given, self.machine = np.random.default_rng(seed), {}, machine
        self.data(1, 1, varies=True)

    def data(self, *shape, varies=None):
        varies = self.rng.random() < 0.5 if varies is None else varies
        array = self.rng.integers(-3, 4, (BATCH if varies else 1, *shape)).astype(float)
        if not varies:
            return known(array[0]), array
        self.given[lazy := unknown(*shape)] = array
        return lazy, array

    def window(self, channels, image, same=False):
        size, stride = self.rng.integers(1, 4, 2), self.rng.integers(1, 3, 2)
        before, after = self.rng.integers(0, size), self.rng.integers(0, size)
        places = np.maximum((image + before + after - size) // stride + 1, 1)
        if same:
            stride, places = np.ones(2, int), np.array(image)
        return Window(channels, image, *(tuple(a.tolist()) for a in (size, stride, before, places)))

    def block(self, kind, window, filters):
        """In the shape of a convolution with this window."""
        places = window.places[0] * window.places[1]
        shape = rows, columns = filters * places, window.columns
        if kind == "diagonal" and rows != columns:
            kind = "kernel"
        if kind == "constant":
            number = float(self.rng.integers(-1, 3))
            return Constant(number), np.full((1, *shape), number)
        if kind == "scaled":
            base, array = self.block(self.rng.choice(KINDS[:-1]), window, filters)
            factor, factors = self.data(rows, 1) if self.rng.random() < 0.7 else (-2.0, -2.0)
            return Scaled(factor, base), array * factors
        if kind == "diagonal":
            lazy, array = self.data(rows, 1) if self.rng.random() < 0.7 else (2.0, 2.0)
            return Diagonal(lazy, rows), array * np.eye(rows)[None]
        if kind in ("kernel", "varying"):
            lazy, array = self.data(window.taps, filters, places if kind == "varying" else 1)
            return Kernel(lazy, window), convolution_matrix(array, window)
        lazy, array = self.data(*{"row": (1, columns), "column": (rows, 1), "dense": shape}[kind])
        return (Dense if kind == "dense" else Repeated)(lazy), array * np.ones(shape)

    def check(self, block, expected):
        lazy = expanded(blocks.values(block), *expected.shape[1:])
        (found,) = Tape(list(self.given), [lazy], self.machine)(*self.given.values())
        assert np.array_equal(found, np.broadcast_to(expected, found.shape))


def convolution_matrix(data, window):
    taps = data.reshape(len(data), window.channels, *window.size, *data.shape[2:])
    out = np.zeros((len(data), data.shape[2], *window.places, window.channels, *window.image))
    for place, (y, x) in enumerate(np.ndindex(window.places)):
        for i, j in np.ndindex(window.size):
            row = y * window.stride[0] + i - window.before[0]
            column = x * window.stride[1] + j - window.before[1]
            if 0 <= row < window.image[0] and 0 <= column < window.image[1]:
                weights = taps[:, :, i, j, :, place % data.shape[3]]
                out[:, :, y, x, :, row, column] = weights.swapaxes(1, 2)
    return out.reshape(len(data), -1, window.columns)


def check_product(case, kinds, same):
    """Of a chain of blocks, grouped at random."""
    image, channels, chain = tuple(case.rng.integers(1, 9, 2).tolist()), 2, []
    for kind in kinds:
        window = case.window(channels, image, same)
        image, channels = window.places, 2 if same else int(case.rng.integers(1, 4))
        chain.insert(0, case.block(kind, window, channels))
    while len(chain) > 1:
        at = case.rng.integers(len(chain) - 1)
        (a, left), (b, right) = chain[at : at + 2]
        chain[at : at + 2] = [(matmul(a, b, left.shape[2]), left @ right)]
    case.check(*chain[0])


def test_products_of_every_pair_of_kinds_equal_the_dense_ones():
    for seed, (a, b, same) in enumerate(product(KINDS, KINDS, (True, False, False))):
        check_product(Case(seed), (a, b), same)


def test_chains_of_convolutions_equal_the_dense_product():
    for seed in range(200):
        case = Case(seed)
        check_product(case, case.rng.choice(KINDS[-4:], 3), seed % 4 == 0)


def test_without_numpys_short_cuts_it_needs_only_functions_that_cupy_has():
    cupy = pytest.importorskip("cupy")

    class Common:
        def __getattr__(self, name):
            assert hasattr(cupy, name)
            return getattr(np, name)

    for seed, kinds in enumerate(product(KINDS, KINDS)):
        check_product(Case(seed, replace(NUMPY, xp=Common(), tile=None)), kinds, seed % 2)
    assert all(hasattr(cupy, op) for op in ELEMENTWISE)


@pytest.mark.gpu
def test_products_on_cupy_equal_the_dense_ones():
    try:
        machine = cupy_machine()
    except ValueError as error:
        pytest.skip(str(error))
    for seed, (a, b, same) in enumerate(product(KINDS, KINDS, (True, False))):
        check_product(Case(seed, machine), (a, b), same)


@pytest.mark.parametrize("op", ARITY)
def test_elementwise_ops_equal_the_dense_ones(op):
    for seed, kinds in enumerate(product(KINDS, KINDS)):
        case = Case(seed)
        window = case.window(2, (4, 3), same=seed % 3 > 0)
        other = case.window(2, (4, 3))._replace(stride=window.stride, places=window.places)
        made = [
            case.block(kind, each, 2)
            for kind, each in zip((*kinds, kinds[0]), (window, other, window), strict=True)
        ]
        operands, arrays = zip(*made[: ARITY[op]], strict=True)
        case.check(blocks.elementwise(op, *operands), getattr(np, op)(*arrays))


def test_operations_keep_the_structure():
    case = Case(0)
    window = Window(2, (9, 9), (3, 3), (1, 1), (1, 1), (9, 9))
    kernel, varying, diagonal, row = (
        case.block(kind, window, 2)[0] for kind in ("kernel", "varying", "diagonal", "row")
    )
    kernels = [
        blocks.elementwise("absolute", kernel),
        blocks.elementwise("maximum", varying, Constant(0.0)),
        blocks.elementwise("multiply", kernel, row),
        blocks.elementwise("add", kernel, diagonal),
        blocks.elementwise("add", kernel, matmul(kernel, kernel, 162)),
        matmul(varying, kernel, 162),
        matmul(kernel, varying, 162),
        matmul(diagonal, kernel, 162),
    ]
    assert {type(blocks.settled(each)) for each in kernels} == {Kernel}
    assert kernels[0].uniform
    assert isinstance(blocks.settled(matmul(diagonal, diagonal, 162)), Diagonal)
    assert isinstance(blocks.elementwise("add", row, Constant(1.0)), Repeated)
    assert blocks.elementwise("subtract", varying, varying) == Constant(0.0)


def random_tensor(case, rows, columns):
    made, grid = {}, []
    for row, height in rows.items():
        grid.append([])
        for column, width in columns.items():
            array = np.zeros((1, height, width))
            if case.rng.random() < 0.6:
                window = Window(1, (1, width), (1, 2), (1, 1), (0, 1), (1, height))
                kinds = ("constant", "dense") if ALL in (row, column) else KINDS
                block, array = case.block(case.rng.choice(kinds), window, 1)
                made[row, column] = blocks.block_of(block.data) if type(block) is Dense else block
            grid[-1].append(np.broadcast_to(array, (BATCH, height, width)))
    return Sparse(rows, columns, made), np.block(grid)


def check_tensor(case, tensor, expected):
    top = 0
    for row, height in tensor.rows.items():
        left = 0
        for column, width in tensor.columns.items():
            case.check(tensor.at(row, column), expected[:, top : top + height, left : left + width])
            left += width
        top += height
    assert (top, left) == expected.shape[1:]


def test_tensors_of_blocks_of_varying_size_equal_dense_arrays():
    rows, inner, columns = {0: 2, 3: 3}, {1: 3, 2: 1, 5: 2}, {0: 3, 4: 2}
    shapes = [(rows, inner), (rows, inner), (rows, ANY), (ANY, inner), (ANY, ANY)]
    for seed, op in enumerate(list(ARITY) * 6):
        case = Case(seed)
        made = [random_tensor(case, *shapes[case.rng.integers(5)]) for _ in range(ARITY[op])]
        tensors, arrays = zip(*made, strict=True)
        check_tensor(case, sparse.elementwise(op, *tensors), getattr(np, op)(*arrays))
        a, left = random_tensor(case, rows, inner)
        b, right = random_tensor(case, inner, columns if seed % 2 else ANY)
        check_tensor(case, sparse.matmul(a, b), left @ right)


@pytest.mark.parametrize("tile", [None, 1, 24, 1 << 16])
def test_a_tape_gives_the_same_in_any_tiles_and_leaves_its_inputs_alone(tile, monkeypatch):
    monkeypatch.setattr(tape, "_LARGE", 20)
    rng = np.random.default_rng(0)
    weights, given = rng.normal(size=(3, 8)), rng.normal(size=(5, 3, 3))
    x, kept = unknown(3, 3), given.copy()
    wide = lazy_product(pointwise("negative", x), known(weights))
    narrow = lazy_product(pointwise("absolute", wide), known(weights.T))
    last = pointwise("multiply", lazy_product(narrow, known(weights)), wide)
    run = Tape([x], [pointwise("add", narrow, x), last], replace(NUMPY, tile=tile))
    expected = abs(given @ weights) @ weights.T
    for _ in range(2):
        first, second = run(given)
        assert np.allclose(first, expected + kept)
        assert np.allclose(second, expected @ weights * (-kept @ weights))
        assert np.array_equal(given, kept)


def test_a_large_product_may_skip_each_inputs_columns_of_zeros():
    rng, x = np.random.default_rng(0), unknown(40, 100)
    weights = rng.normal(size=(100, 1100))
    given = rng.normal(size=(3, 40, 100)) * (rng.random((3, 1, 100)) < [[[0]], [[0.5]], [[1]]])
    assert np.allclose(Tape([x], [lazy_product(x, known(weights))])(given)[0], given @ weights)


def test_a_tape_holds_only_what_varies_and_is_needed():
    x, fixed = unknown(2, 2), pointwise("absolute", known(-np.eye(2)))
    pointwise("negative", x)
    twice = pointwise("add", lazy_product(x, fixed), lazy_product(x, fixed))
    assert len(Tape([x], [twice])) == 2
