import numpy as np
import onnx
import pytest
from common import close, normal
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator

import shardwright as sw

MLP = """(double[batch, 4] x) => (double[batch, 2] y) {
    [up] h = MatMul(x, w1)
    [norm] n = BatchNormalization(h, gain, shift, mean, variance)
    [relu] r = Relu(n)
    shape = Shape(r)
    [same] s = Reshape(r, shape)
    [down] y = Gemm<transB = 1>(s, w2)
}"""
WEIGHTS = {"w1": normal(4, 6), "w2": normal(2, 6), "variance": normal(6) ** 2}
WEIGHTS |= {name: normal(6, seed=k) for k, name in enumerate(["gain", "shift", "mean"])}
X = {"x": normal(8, 4)}


@pytest.fixture
def saved(tmp_path):
    def save(text, weights=None, **options):
        model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')
        for name, value in (weights or {}).items():
            model.graph.initializer.append(numpy_helper.from_array(value, name))
        (tmp_path / "in").mkdir(exist_ok=True)
        onnx.save(model, tmp_path / "in/model.onnx", **options)
        return tmp_path / "in/model.onnx"

    return save


def externally(saved):
    return saved(MLP, WEIGHTS, save_as_external_data=True, size_threshold=0, location="weights")


def reference(path):
    return ReferenceEvaluator(onnx.load(path)).run(None, X)[0]


def names(tensors):
    return {one.name for one in tensors}


def test_initialisers_become_parameters_and_running_statistics_buffers(saved):
    model = sw.onnx.load(saved(MLP, WEIGHTS), X)
    assert names(model.graph.parameters()) == {"w1", "w2", "gain", "shift"}
    assert names(model.graph.buffers()) == {"mean", "variance"}
    assert (names(model.inputs), names(model.outputs)) == ({"x"}, {"y"})
    w = WEIGHTS
    normed = (X["x"] @ w["w1"] - w["mean"]) / np.sqrt(w["variance"] + np.float32(1e-5))
    expected = np.maximum(normed * w["gain"] + w["shift"], 0) @ w["w2"].T
    close(sw.forward(model.outputs[0], X), expected)


@pytest.mark.parametrize("options", [{}, {"mode": "auto"}, {"num_micro_batches": 2}])
def test_nodes_are_marked_by_their_names(saved, options):
    model = sw.onnx.load(saved(MLP, WEIGHTS), dims={"batch": 8})
    (up,) = model.graph.primitives("up")
    up.shard(((1, 1), (1, 2)))
    plan = sw.plan((model.outputs[0] ** 2).mean(), sw.optim.SGD(), devices=4, **options)
    assert plan.verify(X).error < 1e-12


@pytest.mark.parametrize("external", [False, True])
def test_trained_weights_are_written_back(saved, external, tmp_path):
    path = externally(saved) if external else saved(MLP, WEIGHTS)
    model = sw.onnx.load(path, X, frozen="w*", trainable=["w2"])
    loss = (model.outputs[0] * model.graph.parameter("added", np.ones(2))).sum()
    with sw.launch(sw.plan(loss, sw.optim.SGD(0.1), precision="fp64"), "cpu") as job:
        job.step(X)
        trained, expected = job.parameters(), job.evaluate(X, model.outputs[0])
    model.save(tmp_path / "out.onnx", trained)
    onnx.checker.check_model(tmp_path / "out.onnx")
    stored = onnx.load(tmp_path / "out.onnx").graph.initializer
    changed = {w.name for w in stored if (numpy_helper.to_array(w) != WEIGHTS[w.name]).any()}
    assert changed == {"w2", "gain", "shift"}
    close(reference(tmp_path / "out.onnx"), expected, 1e-6)


def test_an_input_that_is_a_shape_takes_its_examples_value(saved):
    path = saved("(float[2, 3] x, int64[2] to) => (float[a, b] y) { y = Reshape(x, to) }")
    with pytest.raises(ValueError, match=r'"to".*example_inputs'):
        sw.onnx.load(path)
    model, x = sw.onnx.load(path, {"to": np.array([3, -1])}), normal(2, 3)
    close(sw.forward(model.outputs[0], {"x": x, "to": [3, -1]}), x.reshape(3, 2), 1e-6)
    with pytest.raises(ValueError, match='"to"'):
        sw.forward(model.outputs[0], {"x": x, "to": [1, -1]})


def test_unsupported_operators_are_listed_at_once_with_their_nodes(saved):
    text = """(float[3] x) => (float[3] y) {
        [first] a = NonZero(x)
        [second] b = NonZero(x)
        [third] y = acme.Frob(a, b)
    }"""
    with pytest.raises(ValueError, match=r'NonZero.*"first", "second"') as raised:
        sw.onnx.load(saved(text))
    raised.match(r'Frob.*"third"')


def test_an_open_dimension_names_itself_and_the_fix(saved):
    with pytest.raises(ValueError, match=r'"x".*"batch" is open.*example_inputs.*dims'):
        sw.onnx.load(saved(MLP, WEIGHTS))


BRANCH = """(float[3] x) => (float[3] y) {{
    limit = Constant<value_float = 0.0>()
    total = ReduceSum<keepdims = 0>({})
    more = Greater(total, limit)
    [choice] y = If(more) <
        then_branch = a () => (float[3] p) {{ p = Abs(x) }},
        else_branch = b () => (float[3] q) {{ q = Neg(x) }}
    >
}}"""


def test_control_flow_may_not_depend_on_data(saved):
    model = sw.onnx.load(saved(BRANCH.format("limit")))
    close(sw.forward(model.outputs[0], {"x": [1, -2, 3]}), [-1, 2, -3])
    with pytest.raises(ValueError, match=r'"choice".*depends on'):
        sw.onnx.load(saved(BRANCH.format("x")))


def test_a_cycle_is_refused(saved):
    text = "(float[3] x) => (float[3] y) { [one] a = Add(x, y) \n [two] y = Neg(a) }"
    with pytest.raises(ValueError, match=r'cycle: "(one|two)" -> "(one|two)"'):
        sw.onnx.load(saved(text))


def test_a_file_that_is_cut_anywhere_is_refused(saved):
    path = saved(MLP, WEIGHTS)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            sw.onnx.load(path, X)


def test_truncated_external_data_is_refused(saved):
    path = externally(saved)
    weights = path.with_name("weights")
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"weights.*truncated"):
        sw.onnx.load(path, X)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(saved, way, tmp_path):
    path = externally(saved)
    outside = path.with_name("weights").rename(tmp_path / "weights")
    if way == "link":
        path.with_name("weights").symlink_to(outside)
    else:
        model = onnx.load(path, load_external_data=False)
        for weight in model.graph.initializer:
            weight.external_data[0].value = "../weights" if way == "relative" else str(outside)
        path.write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="outside the model's folder"):
        sw.onnx.load(path, X)


def test_a_hub_cache_links_the_model_and_its_data_to_one_folder(saved, tmp_path):
    path = externally(saved)
    expected = reference(path)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate([path, path.with_name("weights")]):
        file.symlink_to(file.rename(tmp_path / f"blobs/{number}"))
    close(sw.forward(sw.onnx.load(path, X).outputs[0], X), expected, 1e-6)


def test_operators_are_a_library_with_schemas():
    assert "onnx" in sw.libraries()
    gemm = sw.onnx.schema("Gemm", opset=13)
    assert [(one.name, one.optional) for one in gemm.inputs] == [
        ("A", False),
        ("B", False),
        ("C", True),
    ]
    assert gemm.attributes["alpha"].default == 1
    g = sw.Graph()
    a, b = g.input("a", (2, 3), "float64"), g.constant(normal(4, 3))
    before = str(g)
    assert sw.onnx.check_op("Gemm", a, b, transB=1) is None
    assert "gamma" in sw.onnx.check_op("Gemm", a, b, transB=1, gamma=2.0)
    assert sw.onnx.check_op("Gemm", a, b)
    assert str(g) == before
    y = sw.onnx.apply("Gemm", a, b, transB=1, alpha=2.0)
    close(sw.forward(y, {"a": normal(2, 3)}), 2 * normal(2, 3) @ normal(4, 3).T)


def gradients_of(model, feeds):
    with sw.launch(sw.plan(model.outputs[0].sum(), sw.optim.SGD()), "cpu") as job:
        return job.gradients(feeds)


QUANTISER = {"scale": np.float32(0.01), "zero": np.int8(3)}


def test_a_quantise_pair_passes_the_gradient_where_it_does_not_saturate(saved):
    text = """(float[8, 4] x) => (float[6, 8] y) {
        h = MatMul(x, w)
        q = QuantizeLinear(h, scale, zero)
        moved = Transpose(q)
        y = DequantizeLinear(moved, scale, zero)
    }"""
    x, w = np.float32(X["x"]), np.float32(WEIGHTS["w1"])
    gradients = gradients_of(sw.onnx.load(saved(text, QUANTISER | {"w": w})), {"x": x})
    level = np.round(x @ w / 0.01) + 3
    passes = (level >= -128) & (level <= 127)
    assert 0 < passes.mean() < 1
    assert list(gradients) == ["w"]
    close(gradients["w"], x.T @ passes, 1e-5)


def test_weights_that_integers_keep_from_training_must_be_frozen(saved):
    text = """(float[8, 4] x) => (float[8, 2] y) {
        h = MatMul(x, before)
        q = QuantizeLinear(h, scale, zero)
        product = MatMulInteger(q, stored)
        wide = Cast<to = 1>(product)
        y = MatMul(wide, after)
    }"""
    floats = {"before": np.float32(normal(4, 6)), "after": np.float32(normal(3, 2))}
    path = saved(text, QUANTISER | floats | {"stored": np.ones((6, 3), "int8")})
    with pytest.raises(sw.PlanError, match=r'as integers.*frozen=.*"stored"\n.*frozen=.*"before"'):
        gradients_of(sw.onnx.load(path), X)
    assert list(gradients_of(sw.onnx.load(path, frozen=["stored", "before"]), X)) == ["after"]


def test_a_fresh_bias_with_two_readers_may_be_one_or_two(saved):
    text = """(double[8, 4] x) => (double[8, 4] y) {
        h = Gemm(x, w, bias)
        y = Gemm(h, w, bias)
    }"""
    w = normal(4, 4)
    path = saved(text, {"w": w, "bias": np.zeros(4)})
    with pytest.raises(sw.PlanError, match=r'tied=.*untied=.*"bias"'):
        gradients_of(sw.onnx.load(path), X)
    first, second = 8 * w.sum(1), np.full(4, 8)
    close(gradients_of(sw.onnx.load(path, tied="bias"), X)["bias"], first + second)
    apart = gradients_of(sw.onnx.load(path, untied="bias"), X)
    close([apart["bias"], apart["bias.1"]], [first, second])
    with pytest.raises(ValueError, match='"gain" matches no initialiser'):
        sw.onnx.load(path, tied="gain")
