"""The real cuDNN takes every attention and convolution graph of the examples, for an H100."""

import runpy
import subprocess
import sys

import pytest
from fake_gpus import on_fake_gpus
from runs import ROOT

import shardwright as sw

EXAMPLES = ROOT / "examples"


class PlannedError(Exception):
    """Stops an example when it has built its graph, with the arguments of its `sw.plan`."""


def accepted_graphs(folder, loss, devices=1, mode="semi_auto", num_micro_batches=1, **_):
    """How many distinct graphs a step gives to cuDNN, in all precisions. A refusal fails."""
    loss.graph.save(folder / "model.sw", loss)
    words = [folder / "model.sw", devices, mode, num_micro_batches, "bf16-mixed", "fp32", "fp64"]
    command = [*on_fake_gpus(1), ROOT / "build/bin/cudnn_accepts", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return int(done.stdout)


def graphs_of_script(script, folder, monkeypatch, *arguments):
    def stop(loss, _optimizer, **options):
        raise PlannedError(loss, options)

    monkeypatch.setattr(sw, "plan", stop)
    monkeypatch.setattr(sys, "argv", [str(script), *arguments])
    monkeypatch.syspath_prepend(script.parent)
    with pytest.raises(PlannedError) as stopped:
        runpy.run_path(str(script), run_name="__main__")
    loss, options = stopped.value.args
    return accepted_graphs(folder, loss, **options)


def test_examples(tmp_path, monkeypatch):
    scripts = sorted(EXAMPLES.glob("*.py"))
    counts = {file.stem: graphs_of_script(file, tmp_path, monkeypatch) for file in scripts}
    # Attention and its gradient, deterministic or not. Only bfloat16 has fused attention.
    assert counts == {"pipelined_transformer": 4, "recommender": 0, "tensor_parallel_mlp": 0}


@pytest.mark.long
def test_imported_examples(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "imported")
    resnet = pytest.importorskip("resnet")
    # The published weights would change no graph.
    _, loss = resnet.imported(resnet.ResNet18(), resnet.batches(1, 8, 224)[0])
    # ResNet-18 has 11 distinct convolutions, and each has two gradients, but for the images'.
    whole = accepted_graphs(tmp_path, loss)
    assert whole == (11 * 3 - 1) * 3 * 2
    assert accepted_graphs(tmp_path, loss, devices=4, mode="auto") >= whole

    # BERT's padded attention and its gradient, deterministic or not.
    for name, count in {"bert": 4, "bert_onnx": 4, "large_tables": 0}.items():
        script = EXAMPLES / f"imported/{name}.py"
        assert graphs_of_script(script, tmp_path, monkeypatch, "--small") == count
