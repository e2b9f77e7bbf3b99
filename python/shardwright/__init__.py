"""Write a model for one device, mark a few of its ops, and train it on many workers."""

from shardwright import _loader  # noqa: F401

# isort: split
from shardwright import data, init, lr, models, nn, ops, optim
from shardwright._core import VERSION as _VERSION
from shardwright._core import Error, PlanError
from shardwright._dtype import DType
from shardwright._graph import Graph, Layer, load
from shardwright._job import Job, StepResult, launch
from shardwright._layout import Layout, Sharding
from shardwright._lora import LoRA
from shardwright._plan import Collective, Plan, Verification, forward, load_plan, plan
from shardwright._primitive import Primitive
from shardwright._tensor import Tensor

__version__: str = _VERSION
__all__ = [
    "Collective",
    "DType",
    "Error",
    "Graph",
    "Job",
    "Layer",
    "Layout",
    "LoRA",
    "Plan",
    "PlanError",
    "Primitive",
    "Sharding",
    "StepResult",
    "Tensor",
    "Verification",
    "data",
    "forward",
    "init",
    "launch",
    "load",
    "load_plan",
    "lr",
    "models",
    "nn",
    "ops",
    "optim",
    "plan",
]
