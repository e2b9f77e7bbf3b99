"""Write a model for one device, mark a few of its ops, and train it on many workers."""

from shardwright import _loader  # noqa: F401

# isort: split
from shardwright import (
    comm,
    data,
    init,
    lapack,
    library,
    linalg,
    lr,
    models,
    nn,
    onnx,
    ops,
    optim,
    pblas,
    reductions,
    te,
)
from shardwright._core import VERSION as _VERSION
from shardwright._core import Error, PlanError
from shardwright._dtype import DType
from shardwright._graph import Graph, Tensor, load
from shardwright._job import Job, StepResult, launch
from shardwright._layer import Layer
from shardwright._layout import Layout, Sharding
from shardwright._lora import LoRA
from shardwright._plan import Collective, Plan, SlowPath, Verification, forward, load_plan, plan
from shardwright._primitive import Primitive
from shardwright._torch import TorchModel, from_torch
from shardwright._user_op import register_op
from shardwright.comm import Communicator
from shardwright.library import libraries, load_plugin, register_library
from shardwright.reductions import create_reduction_func

__version__: str = _VERSION

# As in NumPy. `import *` leaves them out, since some would hide Python's own.
all, any, sum, prod = reductions.all, reductions.any, reductions.sum, reductions.prod
mean, count_nonzero = reductions.mean, reductions.count_nonzero
nanmean, nanvar, nanstd = reductions.nanmean, reductions.nanvar, reductions.nanstd

__all__ = [
    "Collective",
    "Communicator",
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
    "SlowPath",
    "StepResult",
    "Tensor",
    "TorchModel",
    "Verification",
    "comm",
    "create_reduction_func",
    "data",
    "forward",
    "from_torch",
    "init",
    "lapack",
    "launch",
    "libraries",
    "library",
    "linalg",
    "load",
    "load_plan",
    "load_plugin",
    "lr",
    "models",
    "nn",
    "onnx",
    "ops",
    "optim",
    "pblas",
    "plan",
    "reductions",
    "register_library",
    "register_op",
    "te",
]
