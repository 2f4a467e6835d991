"""Reading a model and its weights as a network."""

import json
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from opledger.certify.evaluation import Evaluation
from opledger.certify.network import Affine
from opledger.certify.translate import network_of
from opledger.certify.weights import load_weighted
from opledger.errors import UsageError
from opledger.graph.executor import Executor
from opledger.graph.files import save
from opledger.storage.hashing import hash_path
from tests.certify import networks
from tests.graph.networks import Onnx, onnxruntime_session


def scores(model, points):
    flat = np.asarray(points).reshape(len(points), -1, 1)
    return Evaluation(network_of(model)).scores(flat)[0][..., 0]


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(2, 4, (3, 2), padding=(2, 1), dilation=(2, 1), groups=2)
        self.second = nn.Conv2d(4, 4, 3, padding="same", bias=False)
        self.norm, self.line, self.head = nn.BatchNorm2d(4), nn.Conv1d(4, 2, 3, 2), nn.Linear(8, 3)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)
        self.centre = torch.rand(2, 6, 5)
        self.register_buffer("deviation", torch.rand(2, 1, 1) + 0.5, persistent=False)

    def forward(self, x):
        h = self.norm(self.first((x - self.centre) / self.deviation * 0.3)).relu_()
        g = self.second(h)
        g += h
        g = nn.functional.avg_pool2d(torch.sub(g, g.relu(), alpha=2), 3, 2, 1, False, False)
        g = g + nn.functional.adaptive_avg_pool2d(h, 3) - h.mean((2, 3), keepdim=True)
        g = self.line((-g).transpose(2, 3).flatten(2)).relu()
        return self.head(nn.functional.dropout(g.transpose(1, 2).flatten(1), 0.5, self.training))


def exported(module, path, *shape, dynamic=False):
    sizes = ({0: torch.export.Dim("batch")},) if dynamic else None
    program = torch.export.export(module.eval(), (torch.ones(shape),), dynamic_shapes=sizes)
    torch.export.save(program, path)
    return str(path)


def test_an_exported_module_gives_pytorchs_scores(tmp_path):
    torch.manual_seed(0)
    module, points = Everything(), torch.rand(3, 2, 6, 5)
    loaded = load_weighted(exported(module, tmp_path / "m.pt2", 4, 2, 6, 5, dynamic=True))
    assert np.allclose(scores(loaded.model, points), module(points).detach(), atol=1e-5)
    assert loaded.weights == (loaded.graph,)
    # The constants that no state dict holds stay the model's own, and nothing else does.
    torch.save(state := module.state_dict(), checkpoint := str(tmp_path / "c.pt"))
    load_weighted(str(tmp_path / "m.pt2"), checkpoint)
    del state["norm.running_mean"]
    torch.save(state, checkpoint)
    with pytest.raises(UsageError, match=r"lacks the model's weight norm\.running_mean"):
        load_weighted(str(tmp_path / "m.pt2"), checkpoint)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_decomposed_module_gives_pytorchs_scores(tmp_path):
    module, points = Everything().eval(), torch.rand(3, 2, 6, 5)
    program = torch.export.export(module, (points,)).run_decompositions()
    torch.export.save(program, tmp_path / "m.pt2")
    model = load_weighted(str(tmp_path / "m.pt2")).model
    assert np.allclose(scores(model, points), module(points).detach(), atol=1e-5)


def onnx_model(path, batch="N"):
    m = Onnx(x=(batch, 5, 6, 2))
    x = m("Transpose", "x", perm=[0, 3, 1, 2])
    x = m("Conv", x, m.random(3, 2, 2, 3), m.random(3), auto_pad="SAME_UPPER", strides=[2, 1])
    statistics = (m.random(3), m.random(3), m.random(3), m.constant(np.float32([1, 2, 3])))
    x = m("Relu", m("BatchNormalization", x, *statistics))
    x = m("Add", x, m("Add", x, m("GlobalAveragePool", x)))
    x = m("AveragePool", x, kernel_shape=[2, 2], pads=[1, 0, 0, 1], strides=[1, 2])
    x = m("Flatten", m("Transpose", x, perm=[0, 2, 3, 1]))
    x = m("Gemm", x, m.random(4, 27), m.random(4), transB=1, alpha=0.5, beta=2.0)
    return str(m.save(path, m("MatMul", m("Sub", m.random(4), x), m.random(4, 3))))


@pytest.mark.parametrize("batch", ["N", 1, 3])
def test_an_onnx_model_gives_onnxruntimes_scores(batch, tmp_path):
    path = onnx_model(tmp_path / "m.onnx", batch)
    points = np.random.default_rng(0).random((1 if batch == 1 else 3, 5, 6, 2), np.float32)
    (expected,) = onnxruntime_session(path).run(None, {"x": points})
    assert np.allclose(scores(load_weighted(path).model, points), expected, atol=1e-4)


def test_weights_beside_an_onnx_file_are_read_and_hashed_but_none_elsewhere(tmp_path):
    import onnx

    path, points = onnx_model(tmp_path / "m.onnx"), np.ones((1, 60))
    expected = scores(load_weighted(path).model, points)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    loaded = load_weighted(path)
    assert np.array_equal(scores(loaded.model, points), expected)
    assert [each.digest for each in loaded.weights] == [
        hash_path(each).digest for each in (path, tmp_path / "w")
    ]
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../w"
    (tmp_path / "in").mkdir()
    (tmp_path / "in/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(UsageError, match="cannot be read"):
        load_weighted(str(tmp_path / "in/m.onnx"))


@pytest.mark.parametrize("kind", networks.SMALL)
def test_a_graph_with_its_weights_in_a_file_gives_the_executors_scores(kind, tmp_path):
    model = networks.SMALL[kind]()
    save(model.graph, tmp_path / "m.graph")
    np.savez(tmp_path / "w.npz", **model.weights)
    point = np.random.default_rng(0).random(model.graph.specs["x"].shape, np.float32)
    loaded = load_weighted(str(tmp_path / "m.graph"), str(tmp_path / "w.npz"))
    assert np.allclose(scores(loaded.model, point), Executor(*model)(x=point)[0], atol=1e-5)
    with pytest.raises(UsageError, match="--weights FILE gives missing weights"):
        network_of(load_weighted(str(tmp_path / "m.graph")).model)


def test_an_onnx_model_does_not_lend_its_bias_to_a_checkpoint(tmp_path):
    import onnx

    m = Onnx(x=(1, 2))
    path = m.save(tmp_path / "m.onnx", m("Gemm", "x", m.random(2, 2), m.random(2)))
    model = onnx.load(path)
    for at, name in enumerate(("fc.weight", "fc.bias")):
        model.graph.initializer[at].name = model.graph.node[0].input[at + 1] = name
    onnx.save(model, path)
    np.savez(tmp_path / "w.npz", **{"fc.weight": np.eye(2)})
    with pytest.raises(UsageError, match=r"lacks the model's weight fc\.bias"):
        load_weighted(str(path), str(tmp_path / "w.npz"))


def test_a_checkpoint_alone_is_not_a_model(tmp_path):
    (tmp_path / "c.pt").touch()
    with pytest.raises(UsageError, match="holds weights and no graph"):
        load_weighted(str(tmp_path / "c.pt"))


def test_normalisation_biases_and_skips_make_no_layers_of_their_own():
    for model, count in ((networks.convolutional(), 4), (networks.residual(), 7)):
        assert sum(isinstance(each, Affine) for each in network_of(model).layers) == count


def perceptron():
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))


@pytest.fixture(scope="module")
def perceptron_file(tmp_path_factory):
    return exported(perceptron(), tmp_path_factory.mktemp("pt2") / "m.pt2", 1, 4)


def test_a_checkpoint_replaces_the_models_weights(perceptron_file, tmp_path):
    from safetensors.torch import save_file

    trained, points = perceptron(), torch.rand(2, 4)
    state = trained.state_dict()
    save_file(state, tmp_path / "plain.safetensors")
    wrapped = {f"_orig_mod.module.{name}": value for name, value in state.items()}
    torch.save({"step": 3, "model": wrapped, "optimizer": {0: {"m": points}}}, tmp_path / "all.pt")
    for path in (tmp_path / "plain.safetensors", tmp_path / "all.pt"):
        loaded = load_weighted(perceptron_file, str(path))
        assert np.allclose(scores(loaded.model, points), trained(points).detach(), atol=1e-6)
        assert [each.digest for each in loaded.weights] == [hash_path(path).digest]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda s: s | {"4.weight": torch.ones(2)}, "no weight named 4.weight"),
        (lambda s: {k: v for k, v in s.items() if k != "2.weight"}, "lacks the model's weight"),
        (lambda s: {k: v for k, v in s.items() if k != "2.bias"}, "lacks the model's weight"),
        (lambda s: s | {"0.bias": torch.ones(2)}, r"0.bias is \[2\]"),
        (lambda s: {"model": s, "average": s}, "and holds 2"),
        (lambda s: [1], "and holds 0"),
        (lambda s: perceptron(), "cannot be read as a state dict"),
        (lambda s: s | {"0.bias": torch.full((5,), torch.nan)}, "not all finite"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(change, problem, perceptron_file, tmp_path):
    torch.save(change(perceptron().state_dict()), tmp_path / "c.pt")
    with pytest.raises(UsageError, match=problem):
        network_of(load_weighted(perceptron_file, str(tmp_path / "c.pt")).model)


def test_an_archive_whose_strides_leave_their_data_is_refused(perceptron_file, tmp_path):
    with zipfile.ZipFile(perceptron_file) as old, zipfile.ZipFile(tmp_path / "m.pt2", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith("weights_config.json"):
                listing = json.loads(data)
                listing["config"]["0.weight"]["tensor_meta"]["strides"][0]["as_int"] = 1 << 20
                data = json.dumps(listing)
            new.writestr(name, data)
    with pytest.raises(UsageError, match="cannot be read"):
        load_weighted(str(tmp_path / "m.pt2"))


@torch.library.custom_op("certify_tests::flip", mutates_args=("y",))
def flip(y: torch.Tensor) -> None:
    y.neg_()


@pytest.mark.parametrize(
    ("write", "problem"),
    [
        (lambda y: y.view(-1).relu_(), "changed in place"),
        (lambda y: y.relu_(), "output cannot be certified: it reads memory"),
        (lambda y: torch.neg(y, out=y), "through `out`"),
        (flip, r"does not support certify_tests\.flip"),
    ],
)
def test_a_write_behind_a_view_is_refused_and_not_lost(write, problem, tmp_path):
    class Sly(nn.Module):
        def forward(self, x):
            view = (y := x * 2).view(1, 4)
            write(y)
            return view

    model = load_weighted(exported(Sly(), tmp_path / "m.pt2", 1, 4)).model
    with pytest.raises(UsageError, match=problem):
        network_of(model)


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda b, x: b.apply("tanh", b.gelu(x)), "does not support aten.gelu, aten.tanh"),
        (lambda b, x: b.softmax(x), "from before the softmax"),
        (lambda b, x: x * x, r"\(aten.mul\) cannot be certified: both of its factors"),
        (lambda b, x: 1 / x, "its other depends on the input"),
        (lambda b, x: x + b.apply("mean", b.normal(2), dim=(0,)), "operand does not depend on"),
        (lambda b, x: x / 0, "not all finite"),
        (lambda b, x: x.permute(1, 0) @ b.normal(2, 2), "mixes a batch's examples"),
        (lambda b, x: b.apply("mean", x, dim=(0,)), "mixes a batch's examples"),
        (lambda b, x: x + b.normal(2, 2), "treats them differently"),
        (lambda b, x: x @ b.normal(2, 1), "two classes or more"),
        (lambda b, x: x + b.input("y", (2, 2)), "and has 2: x, y"),
    ],
)
def test_what_cannot_be_certified_is_named(build, problem):
    b = networks.Random(0)
    with pytest.raises(UsageError, match=problem):
        network_of(b.model(build(b, b.input("x", (2, 2)))))
