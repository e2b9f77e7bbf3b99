"""The arguments that a module is traced with, and the names of its inputs and outputs."""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as trees

from shardwright._torch.table import require


@dataclasses.dataclass(frozen=True)
class Example:
    """`leaves` has every argument by name, in the order in which `structure` takes them."""

    leaves: dict[str, Any]
    structure: Any
    batch_dims: dict[str, int | None]  # For each tensor.

    @property
    def tensors(self) -> dict[str, Any]:
        return {name: self.leaves[name] for name in self.batch_dims}

    def with_tensors(self, tensors: Mapping[str, Any]) -> "Example":
        return dataclasses.replace(self, leaves=self.leaves | dict(tensors))

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies, since a module may write to them and one tensor given twice is two inputs."""
        copies = {name: x.clone() for name, x in self.tensors.items()}
        args, kwargs = self.structure.unflatten((self.leaves | copies).values())
        return args, kwargs


def example_of(module: Any, given: Any, batch_dims: Mapping[str, int | None]) -> Example:
    if isinstance(given, Mapping):
        args, kwargs = (), dict(given)
    else:
        args, kwargs = tuple(given) if isinstance(given, tuple | list) else (given,), {}
    values, structure = trees.tree_flatten((args, kwargs))
    numbered_args, numbered_kwargs = structure.unflatten(range(len(values)))
    signature = inspect.signature(module.forward)
    try:
        numbered = dict(signature.bind(*numbered_args, **numbered_kwargs).arguments)
    except TypeError as error:
        raise TypeError(f"example_inputs do not fit the module's forward: {error}") from None
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            numbered |= numbered.pop(parameter.name, {})
    leaves = dict(zip(_names(numbered), values, strict=True))
    refuse_fakes(leaves)
    tensors = {
        name: torch.tensor(x) if isinstance(x, np.ndarray) else x.detach()
        for name, x in leaves.items()
        if isinstance(x, np.ndarray | torch.Tensor)
    }
    return Example(leaves | tensors, structure, _batch_dims(tensors, batch_dims))


def refuse_fakes(values: Mapping[str, Any]) -> None:
    for name, x in values.items():
        require(not is_fake(x), f'"{name}" is a fake tensor, and has no values')


def output_names(structure: Any) -> list[str]:
    results = structure.unflatten(range(structure.num_leaves))
    return _names(results if isinstance(results, Mapping) else {"output": results})


def _names(numbered: Mapping[str, Any]) -> list[str]:
    """The path to each number, in their order."""
    paths = {
        number: ".".join(str(dataclasses.astuple(key)[0]) for key in path)
        for path, number in trees.tree_leaves_with_path(dict(numbered))
    }
    return [paths[number] for number in sorted(paths)]


def _batch_dims(tensors: dict[str, Any], given: Mapping[str, int | None]) -> dict[str, int | None]:
    """Unless it is given, the batch is the size that most inputs begin with."""
    for name in given.keys() - tensors.keys():
        raise ValueError(f'batch_dims names "{name}", but the inputs are: {", ".join(tensors)}')
    sizes = Counter(x.shape[given.get(name) or 0] for name, x in tensors.items() if x.ndim)
    return {
        name: given.get(name, 0 if x.ndim and x.shape[0] == sizes.most_common(1)[0][0] else None)
        for name, x in tensors.items()
    }
