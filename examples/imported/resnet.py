"""A published ResNet-18 in plain PyTorch, trained on one worker and on four."""

from typing import Any

import numpy as np
import torch
from beside_torch import STEPS, Reference, is_small
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

import shardwright as sw


class Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample += nn.Sequential(
                nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)
            )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class ResNet18(nn.Module):
    def __init__(self, width: int = 64, classes: int = 1000) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(width * a, width * b), Block(width * b, width * b))
            for a, b in ((1, 1), (1, 2), (2, 4), (4, 8))
        )
        self.fc = nn.Linear(8 * width, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.maxpool(self.bn1(self.conv1(images)).relu_())
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def published() -> ResNet18:
    module = ResNet18()
    module.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return module


def batches(count: int, batch: int, side: int) -> list[dict[str, Any]]:
    random = np.random.default_rng(0)
    return [
        {
            "images": random.normal(size=(batch, 3, side, side)).astype(np.float32),
            "labels": random.integers(10, size=batch),
        }
        for _ in range(count)
    ]


def in_torch(module: Any, feeds: Any) -> tuple[torch.Tensor, torch.Tensor]:
    logits = module(feeds["images"].to(module.fc.weight.dtype))
    return logits, nn.functional.cross_entropy(logits, feeds["labels"])


def imported(module: Any, feeds: Any) -> tuple[sw.TorchModel, sw.Tensor]:
    model = sw.from_torch(module, feeds["images"])
    labels = model.graph.input("labels", feeds["labels"].shape, "int64")
    return model, sw.ops.cross_entropy(model.outputs[0], labels)


if __name__ == "__main__":
    small = is_small(__doc__)
    torch.manual_seed(0)
    module = ResNet18(4, 10) if small else published()
    data = batches(STEPS, 8, 64 if small else 224)
    model, loss = imported(module, data[0])
    reference = Reference(module, in_torch, data)
    reference.compare(loss, model.outputs[0])
    trained = reference.compare(loss, model.outputs[0], devices=4, mode="auto")
    print(module.load_state_dict(model.state_dict(trained)))
