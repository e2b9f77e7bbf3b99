"""A published BERT from `transformers`, tuned to give set embeddings, on one worker and on four."""

from typing import Any

import numpy as np
import torch
import transformers
from beside_torch import STEPS, Reference, is_small

import shardwright as sw

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def bert(small: bool = False, dropout: float = 0, **options: Any) -> Any:
    options |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    if not small:
        name = "sentence-transformers/all-MiniLM-L6-v2"
        return transformers.BertModel.from_pretrained(name, add_pooling_layer=False, **options)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=99, intermediate_size=64, **sizes, **options)
    return transformers.BertModel(config, add_pooling_layer=False)


def batches(count: int, batch: int, seq: int, config: Any) -> list[dict[str, Any]]:
    """Random sentences of many lengths, each with the embedding that it should get."""
    random = np.random.default_rng(0)
    masks = np.arange(seq) < random.integers(seq // 2, seq + 1, (count, batch, 1))
    return [
        {
            "input_ids": random.integers(1, config.vocab_size, (batch, seq)) * mask,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": random.integers(2, size=(batch, seq)),
            "wanted": random.normal(size=(batch, config.hidden_size)).astype(np.float32),
        }
        for mask in masks
    ]


def loss_of(states: Any, mask: Any, wanted: Any) -> Any:
    """For PyTorch's tensors and for ours. An embedding is the mean of a sentence's states."""
    embeddings = (states * mask[:, :, None]).sum(1) / mask.sum(1)[:, None]
    return ((embeddings - wanted) ** 2).mean()


def in_torch(module: Any, feeds: Any) -> tuple[torch.Tensor, torch.Tensor]:
    states = module(**{name: feeds[name] for name in INPUTS}).last_hidden_state
    return states, loss_of(states, feeds["attention_mask"], feeds["wanted"])


def with_loss(model: Any, feeds: Any) -> Any:
    wanted = model.graph.input("wanted", feeds["wanted"].shape)
    return loss_of(model.outputs[0], model.graph.tensor("attention_mask"), wanted)


def imported(module: Any, feeds: Any) -> tuple[sw.TorchModel, sw.Tensor]:
    model = sw.from_torch(module.train(), {name: feeds[name] for name in INPUTS})
    return model, with_loss(model, feeds)


if __name__ == "__main__":
    small = is_small(__doc__)
    torch.manual_seed(0)
    module = bert(small)
    data = batches(STEPS, 8, 16 if small else 128, module.config)
    model, loss = imported(module, data[0])
    reference = Reference(module, in_torch, data)
    reference.compare(loss, model.outputs[0])
    trained = reference.compare(loss, model.outputs[0], devices=4, mode="auto")
    print(module.load_state_dict(model.state_dict(trained)))
