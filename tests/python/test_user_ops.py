"""Ops written as tensor expressions, against the built-in ones and arithmetic."""

import json
from pathlib import Path

import numpy as np
import pytest
from common import close, normal, sweep
from pretrained import metrics_of, run

import shardwright as sw
from shardwright import ops, te

STORED = Path(__file__).parent / "data/user-op-v1.sw"


def rms_norm(x, w, eps=1e-5):
    k = te.reduce_axis(x.shape[1])
    squares = te.compute(x.shape[:1], lambda i: te.reduce_sum(x[i, k] ** 2, axis=k))
    return te.compute(
        x.shape, lambda i, j: x[i, j] * te.rsqrt(squares[i] / x.shape[1] + eps) * w[j]
    )


def softmax(x):
    k = te.reduce_axis(x.shape[1])
    top = te.compute(x.shape[:1], lambda i: te.reduce_max(x[i, k], axis=k))
    return te.compute(
        x.shape,
        lambda i, j: te.exp(x[i, j] - top[i]) / te.reduce_sum(te.exp(x[i, k] - top[i]), axis=k),
    )


def matmul(a, b):
    k = te.reduce_axis(a.shape[1])
    return te.compute(
        (a.shape[0], b.shape[1]), lambda i, j: te.reduce_sum(a[i, k] * b[k, j], axis=k)
    )


def pointwise(function):
    return lambda *xs: te.compute(xs[0].shape, lambda *at: function(*(x[at] for x in xs)))


RmsNorm, Softmax, Product = (sw.register_op(f.__name__, f) for f in (rms_norm, softmax, matmul))
FEEDS = {"x": normal(6, 5)}


def model(norm, product, last, dtype="float64"):
    g = sw.Graph()
    scale, w = (
        g.parameter(name, normal(*shape).astype(dtype))
        for name, shape in {"scale": [5], "w": [5, 7]}.items()
    )
    return (
        last(product(norm(g.input("x", (6, 5), dtype), scale), w)) * np.arange(7, dtype=dtype)
    ).mean()


def gradients_of(loss, feeds=FEEDS, **options):
    with sw.launch(sw.plan(loss, sw.optim.SGD(), **options), "cpu") as job:
        return job.gradients(feeds)


@pytest.mark.parametrize("layout", sweep(["one", "cut", "stages", "auto"], quick=["cut", "stages"]))
def test_a_model_of_users_ops_is_the_built_in_one_under_any_layout(layout):
    marked, options = (RmsNorm(eps=0.1), Product(), Softmax()), {}
    if layout == "cut":
        for primitive, strategy in zip(
            marked, [((2, 2), (2,)), ((1, 2), (2, 2)), ((1, 4),)], strict=True
        ):
            primitive.shard(strategy)
        options = {"devices": 4, "zero": 1}
    elif layout == "stages":
        marked[0].set_stage(0).recompute()
        marked[2].set_stage(1)
        options = {"devices": 4, "num_micro_batches": 2}
    elif layout == "auto":
        options = {"devices": 3, "mode": "auto"}
    expected = gradients_of(model(lambda x, w: ops.rms_norm(x, w, 0.1), ops.matmul, ops.softmax))
    for name, gradient in gradients_of(model(*marked), **options).items():
        close(gradient, expected[name], 1e-7)
    sw.plan(model(*marked, "float32"), sw.optim.AdamW(), **options).verify(FEEDS, 2)


def test_the_rule_follows_from_the_body():
    g = sw.Graph()
    y = Product().shard(((2, 2), (2, 1)))(g.input("x", (6, 4)), g.parameter("w", normal(4, 8)))
    plan = sw.plan(y, devices=4)
    assert [each.kind for each in plan.collectives()] == ["all_reduce"]
    assert plan.boxes(y, 2) == [(slice(3, 6), slice(0, 8))]
    assert "matmul_" in str(plan)
    ramp = sw.register_op("Ramp", lambda x: te.compute(x.shape, lambda i, j: x[i, j] + 10 * i + j))
    y = ramp().shard(((2, 2),))(g.input("z", (5, 3)))
    assert sw.plan(y, devices=4).collectives() == []
    close(
        sw.forward(y, {"z": np.zeros((5, 3))}, devices=4), np.add.outer(10 * np.arange(5), range(3))
    )


def test_each_function_has_its_derivative():
    names = [
        "exp",
        "expm1",
        "log",
        "log1p",
        "sqrt",
        "rsqrt",
        "tanh",
        "sigmoid",
        "erf",
        "sin",
        "cos",
        "tan",
        "atan",
        "abs",
    ]
    pairs = [(getattr(te, name), getattr(ops, name)) for name in names]
    pairs += [
        (f, f)
        for f in (lambda x: x**x, lambda x: 1 / -x, lambda x: x % 0.3, lambda x: 2.0**x - x**3)
    ]
    pairs += [
        (
            lambda x, m=m: m.atan2(x, 1 - x) + m.maximum(x, 1 - x) * m.minimum(x, x * x)
            for m in (te, ops)
        )
    ]
    pairs[-1] = tuple(pairs[-1])
    x, g = np.array([0.2, 0.5, 0.8]), sw.Graph()
    loss = 0
    for n, (mine, builtin) in enumerate(pairs):
        loss += sw.register_op("F", pointwise(mine))()(g.parameter(f"mine{n}", x)).sum()
        loss += builtin(g.parameter(f"builtin{n}", x)).sum()
    safe = sw.register_op("Root", pointwise(lambda x: te.if_then_else(x > 0, te.sqrt(x), 0)))
    found = gradients_of(loss + safe()(g.parameter("root", np.array([-1.0, 0, 4]))).sum(), {})
    for n in range(len(pairs)):
        close(found[f"mine{n}"], found[f"builtin{n}"])
    close(found["root"], [0, 0, 0.25])


def test_a_given_gradient_and_several_results():
    straight = sw.register_op(
        "Straight", pointwise(lambda x, n: te.round(x) * n), lambda x, n, y, dy: (dy, None)
    )
    both = sw.register_op("Both", pointwise(lambda x: (te.sin(x), x > 0, x * x)))
    g, x = sw.Graph(), normal(5)
    sine, positive, square = both()(g.parameter("v", x))
    loss = (straight()(g.parameter("w", x), np.arange(5)) * x).sum() + (
        sine + square * positive
    ).sum()
    found = gradients_of(loss, {}, devices=2)
    close(found["w"], x)
    close(found["v"], np.cos(x) + 2 * x * (x > 0))


def test_halves_are_computed_in_float32():
    x = sw.Graph().input("x", (6, 5), "bfloat16")
    y = Softmax()(x)
    assert y.dtype == "bfloat16"
    close(*sw.forward([y, ops.softmax(x)], FEEDS), 2.0**-8)
    mixed = gradients_of(model(RmsNorm(), Product(), Softmax(), "float32"), precision="bf16-mixed")
    close(mixed["w"], gradients_of(model(ops.rms_norm, ops.matmul, ops.softmax))["w"], 0.02)


def sample_graph(name="norm"):
    return model(
        sw.register_op(name, rms_norm)(), Product(), lambda y: y * sw.nanvar(y, 1, keepdims=True)
    )


def sample_loss():
    x = FEEDS["x"]
    y = (x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * normal(5)) @ normal(5, 7)
    return (y * y.var(1, keepdims=True) * np.arange(7)).mean()


def test_a_stored_graph_holds_its_ops():
    close(sw.forward(sw.load(STORED).outputs(), FEEDS)[0], sample_loss())


def test_workers_with_no_python_run_an_op_of_any_name(tmp_path):
    loss = sample_graph('a"b\n</script> */')
    loss.graph.save(tmp_path / "model.sw", [loss])
    np.save(tmp_path / "x.npy", FEEDS["x"])
    job = ["--model", tmp_path / "model.sw", "--devices", 2, "--device", "cpu"]
    run(
        "train",
        *job,
        "--data",
        f"x={tmp_path}/x.npy",
        "--steps",
        2,
        "--out",
        tmp_path / "run",
        SHARDWRIGHT_PYTHON="/none",
    )
    close(metrics_of(tmp_path / "run")[0]["loss"], sample_loss(), 1e-9)
    plan = sw.plan(loss, sw.optim.SGD(), devices=2, mode="auto")
    assert "</script> */" not in plan.to_html()
    exec(plan.marks(), {"g": loss.graph, "sw": sw})


def test_it_fuses_with_its_neighbours_and_a_product_goes_to_blas(tmp_path):
    def calls(norm, product):
        loss = model(lambda x, w: ops.relu(norm(x + 1, w)), product, lambda y: y)
        loss.graph.save(tmp_path / "model.sw", [loss])
        text = run(
            "plan", "--model", tmp_path / "model.sw", "--device", "cpu", "--kernels", "--json"
        )
        rows = json.loads(text)["kernels"]
        return sorted(row["kind"] for row in rows if row["phase"] == "forward")

    assert calls(RmsNorm(), Product()) == calls(ops.rms_norm, ops.matmul)


def test_faults_name_the_op_and_the_users_line():
    x = sw.Graph().input("x", (4,))
    for error, reason, body, grad in [
        (
            ValueError,
            "out of bounds: on axis 0 from 1 to 4",
            lambda x: te.compute(4, lambda i: x[i + 1]),
            None,
        ),
        (TypeError, "must be a te.Tensor", lambda x: x[0], None),
        (ValueError, "not one of its inputs", lambda x: te.placeholder(4), None),
        (
            ValueError,
            "shape of each input",
            lambda x: x,
            lambda x, y, dy: te.compute(3, lambda i: dy[i]),
        ),
    ]:
        with pytest.raises(error, match=r"test_user_ops.py:\d+: .*" + reason):
            sw.register_op("Mine", body, grad)()(x)
    with pytest.raises(sw.PlanError, match='softmax "softmax_'):
        sw.plan(Softmax().shard(((2,),))(x.reshape(2, 2)), devices=2)
