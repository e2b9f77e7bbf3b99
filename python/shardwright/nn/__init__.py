"""Modules with named parameters. Layers have PyTorch's arguments and weight shapes."""

from shardwright.nn._activations import (
    GELU,
    Dropout,
    Flatten,
    Identity,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from shardwright.nn._attention import Attention
from shardwright.nn._containers import ModuleList, Sequential
from shardwright.nn._experts import MixtureOfExperts
from shardwright.nn._images import (
    AdaptiveAvgPool,
    AvgPool,
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    MaxPool,
)
from shardwright.nn._linear import Embedding, EmbeddingBag, Linear
from shardwright.nn._module import Module
from shardwright.nn._norms import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from shardwright.nn._parameter import Buffer, Parameter

__all__ = [
    "GELU",
    "AdaptiveAvgPool",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "Buffer",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dropout",
    "Embedding",
    "EmbeddingBag",
    "Flatten",
    "GroupNorm",
    "Identity",
    "LayerNorm",
    "Linear",
    "MaxPool",
    "MixtureOfExperts",
    "Module",
    "ModuleList",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
]
