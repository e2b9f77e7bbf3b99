"""The same BERT from its ONNX file, into which the trained weights are written back."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from bert import INPUTS, batches, bert, in_torch, with_loss
from beside_torch import STEPS, Arrays, Reference, is_small
from huggingface_hub import hf_hub_download

import shardwright as sw


class Gelu(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * (torch.erf(x / float(np.float32(2**0.5))) + 1) * 0.5


def with_the_files_constants(module: Any) -> Any:
    """The file holds its square roots as float32, which float64 would tell from the true ones."""
    for layer in module.encoder.layer:
        attention = layer.attention.self
        attention.scaling = 1 / float(np.float32(attention.attention_head_size**0.5))
        layer.intermediate.intermediate_act_fn = Gelu()
    return module


class Positional(torch.nn.Module):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.bert = module

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.bert(**dict(zip(INPUTS, inputs, strict=True))).last_hidden_state


def exported(module: Any, feeds: Arrays, path: Path) -> Path:
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        # Renaming finds each weight by its values, so no two may be equal.
        for weight in module.parameters():
            weight += torch.randn_like(weight) / 50
        inputs = tuple(torch.from_numpy(feeds[name]) for name in INPUTS)
        torch.onnx.export(Positional(module), inputs, path, input_names=INPUTS, dynamo=False)
    return path


class Renaming:
    """The exporter gave the matrices new names, and transposed them."""

    def __init__(self, model: sw.onnx.Model, module: Any) -> None:
        held, self.found = model.graph.parameters(), {}
        for tensor, value in zip(held, sw.forward(held), strict=True):
            for name, weight in module.state_dict().items():
                for axes in (None, range(value.ndim)):
                    if np.array_equal(value.transpose(axes), weight):
                        self.found[name] = tensor.name, axes

    def __call__(self, ours: Arrays) -> Arrays:
        return {name: ours[own].transpose(axes) for name, (own, axes) in self.found.items()}


if __name__ == "__main__":
    small = is_small(__doc__)
    torch.manual_seed(0)
    module = with_the_files_constants(bert(small, attn_implementation="eager"))
    # Nothing in an ONNX file keeps the padding's row from learning.
    module.embeddings.word_embeddings.padding_idx = None
    data = batches(STEPS, 8, 16 if small else 128, module.config)
    with tempfile.TemporaryDirectory() as folder:
        if small:
            path = exported(module, data[0], Path(folder, "small.onnx"))
        else:
            path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        model = sw.onnx.load(path, {name: data[0][name] for name in INPUTS})
        loss, renaming = with_loss(model, data[0]), Renaming(model, module)
        reference = Reference(module, in_torch, data)
        reference.compare(loss, model.outputs[0], renaming)
        trained = reference.compare(loss, model.outputs[0], renaming, devices=4, mode="auto")
        model.save(Path(folder, "trained.onnx"), trained)
