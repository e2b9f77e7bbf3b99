"""Sequences of a known length, against ONNX's reference evaluator."""

import numpy as np
import onnx
import pytest
from common import close, normal
from onnx.reference import ReferenceEvaluator

import shardwright as sw

X = normal(5, 3)


def model_of(nodes):
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 18]>
        main (double[5, 3] x) => (double[?, ?] y)
        <int64 two = {{2}}, int64 last = {{-1}}, int64[2] sizes = {{1, 4}}>
        {{ {nodes} }}""")


def loaded(nodes, folder):
    onnx.save(model_of(nodes), folder / "model.onnx")
    return sw.onnx.load(folder / "model.onnx")


@pytest.mark.parametrize(
    "nodes",
    [
        "s = SplitToSequence(x, two)  y = SequenceAt(s, last)",
        "s = SplitToSequence(x, sizes)  y = SequenceAt(s, last)",
        "s = SplitToSequence<axis = -1>(x)  y = SequenceAt(s, two)",
        "s = SplitToSequence<keepdims = 0>(x)  y = ConcatFromSequence<axis = 1, new_axis = 1>(s)",
        "n = Neg(x)  s = SequenceConstruct(x, n)  y = ConcatFromSequence<axis = -1>(s)",
    ],
)
def test_they_are_lists_of_tensors(nodes, tmp_path):
    (expected,) = ReferenceEvaluator(model_of(nodes)).run(None, {"x": X})
    close(
        sw.forward(loaded(nodes, tmp_path).outputs[0], {"x": X}, device="cpu"), np.array(expected)
    )


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("s = SplitToSequence(x, sizes)  y = SequenceAt(s, two)", "from -2 to 1"),
        ("s = SplitToSequence(x, last)  y = SequenceAt(s, two)", "must be positive"),
        ("y = SplitToSequence(x)", "can be read only by"),
        ("y = SequenceAt(x, two)", "no SplitToSequence or SequenceConstruct gives it"),
    ],
)
def test_other_uses_are_refused(nodes, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        loaded(nodes, tmp_path)
