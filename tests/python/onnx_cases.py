"""ONNX's own node tests, from the installed packages, and how one is judged."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from common import TYPES
from onnx import numpy_helper

import shardwright as sw

DEBIAN = Path("/usr/share/libonnx-testdata/data/node")
# These expect one generator's random bits, or store bfloat16 as uint16.
LEFT_OUT = re.compile(r"training_dropout|bernoulli")


@dataclass
class Case:
    name: str
    model: Path
    feeds: dict
    expected: list


def read_tensors(folder, side, declared):
    """None stands for what is no tensor."""
    return [
        numpy_helper.to_array(onnx.load_tensor(folder / f"{side}_{i}.pb"))
        if value.type.HasField("tensor_type")
        else None
        for i, value in enumerate(declared)
    ]


def by_name(graph, arrays):
    pairs = zip(graph.input, arrays, strict=False)
    return {one.name: x for one, x in pairs if isinstance(x, np.ndarray) and x.dtype.name in TYPES}


def debian_cases():
    for folder in sorted(DEBIAN.iterdir()):
        if LEFT_OUT.search(folder.name) or "BFLOAT16" in folder.name:
            continue
        graph, data = onnx.load(folder / "model.onnx").graph, folder / "test_data_set_0"
        feeds = by_name(graph, read_tensors(data, "input", graph.input))
        yield Case(
            folder.name, folder / "model.onnx", feeds, read_tensors(data, "output", graph.output)
        )


def newest_cases(folder):
    """Those that the `onnx` package makes, up to the latest opset."""
    from onnx.backend.test.case.node import collect_testcases

    def arrays(values):
        is_proto = [isinstance(x, onnx.TensorProto) for x in values]
        return [
            numpy_helper.to_array(x) if proto else np.asarray(x) if np.isscalar(x) else x
            for x, proto in zip(values, is_proto, strict=True)
        ]

    np.random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    for case in cases:
        inputs, outputs = map(arrays, case.data_sets[0])
        if LEFT_OUT.search(case.name):
            continue
        inputs = [
            x.astype(np.float32) if getattr(x, "dtype", None) == "bfloat16" else x for x in inputs
        ]
        path = folder / f"{case.name}.onnx"
        onnx.save(case.model, path)
        yield Case(case.name, path, by_name(case.model.graph, inputs), outputs)


def compare(got, expected):
    """By ONNX's own tolerances, but for floats of 16 bits, which get a few of their roundings."""
    rtol, atol = {"float16": (4e-3, 1e-3), "bfloat16": (3e-2, 8e-3)}.get(
        expected.dtype.name, (1e-3, 1e-6)
    )
    if expected.dtype.name == "bfloat16":
        expected = expected.astype(np.float32)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol, atol)
    else:
        np.testing.assert_array_equal(got, expected)


def judge(cases):
    """The names that pass, and by name the refusals and the wrong answers."""
    passed, refused, wrong = [], {}, {}
    for case in cases:
        try:
            model = sw.onnx.load(case.model, example_inputs=case.feeds)
        except ValueError as error:
            refused[case.name] = str(error)
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                results = sw.forward(model.outputs, case.feeds)
            for got, expected in zip(results, case.expected, strict=True):
                compare(got, expected)
            passed.append(case.name)
        except Exception as error:
            wrong[case.name] = f"{type(error).__name__}: {error}"
    return passed, refused, wrong
