"""Runs PyTorch's exporter, and has it decompose the operators that we do not translate."""

import dataclasses
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as trees

from shardwright._location import warn
from shardwright._torch.table import TRANSLATIONS


# Decomposing drops both `detach` and `no_grad`, and keeps an operator that it does not know.
@torch.library.custom_op("shardwright::stop_gradient", mutates_args=())
def stop_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


stop_gradient.register_fake(torch.empty_like)
STOP_GRADIENT = torch.ops.shardwright.stop_gradient.default


@dataclasses.dataclass(frozen=True)
class Exported:
    """The names are of the program's own inputs and outputs, in order."""

    program: Any
    input_names: list[str]
    output_names: list[str]


def export(module: Any, example_inputs: Any) -> Exported:
    args, kwargs = _arguments(example_inputs)
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"example_inputs do not fit the module's forward: {error}") from None
    custom: set[str] = set()
    hook = module.register_forward_hook(lambda _, __, y: custom.update(_custom_backwards(y)))
    try:
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            program = torch.export.export(module, args, kwargs, strict=False)
            _mark_stopped_gradients(program.graph_module)
            table = torch.export.default_decompositions().materialize()
            program = program.run_decompositions(
                {op: how for op, how in table.items() if str(op) not in TRANSLATIONS}
            )
    except GuardOnDataDependentSymNode as error:
        raise ValueError(
            "the module's control flow depends on data, and a graph is the same in every step. "
            "Choose with torch.where instead. PyTorch's error, above, has the line"
        ) from error
    except (RuntimeError, AssertionError) as error:
        hint = ". Turn the model's use_cache off" if "Cache'> in output" in str(error) else ""
        raise ValueError(f"PyTorch cannot export the module{hint}: {error}") from error
    finally:
        hook.remove()
    if custom:
        warn(
            "PyTorch exports no custom backward, so these get the gradient of their forward: "
            + ", ".join(sorted(custom))
        )
    inputs, outputs = program.call_spec.in_spec, program.call_spec.out_spec
    args, kwargs = inputs.unflatten(range(inputs.num_leaves))
    bound = signature.bind(*args, **kwargs)
    results = outputs.unflatten(range(outputs.num_leaves))
    return Exported(
        program,
        _names(bound.arguments, signature),
        _names(results if isinstance(results, Mapping) else {"output": results}),
    )


def _arguments(given: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(given, Mapping):
        both: Any = (), dict(given)
    else:
        both = tuple(given) if isinstance(given, tuple | list) else (given,), {}
    both = trees.tree_map_only(np.ndarray, torch.tensor, both)
    # One tensor given twice would be exported as one input.
    args, kwargs = trees.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), both)
    return args, kwargs


def _names(numbered: Mapping[str, Any], signature: inspect.Signature | None = None) -> list[str]:
    """The path to each number, in their order."""
    numbered = dict(numbered)
    for parameter in signature.parameters.values() if signature else ():
        if parameter.kind is parameter.VAR_KEYWORD:
            numbered |= numbered.pop(parameter.name, {})
    paths = {
        number: ".".join(str(dataclasses.astuple(key)[0]) for key in path)
        for path, number in trees.tree_leaves_with_path(numbered)
    }
    return [paths[number] for number in sorted(paths)]


def _custom_backwards(outputs: Any) -> set[str]:
    waiting = [getattr(y, "grad_fn", None) for y in trees.tree_leaves(outputs)]
    seen = set()
    while waiting:
        function = waiting.pop()
        if function is not None and function not in seen:
            seen.add(function)
            waiting += [earlier for earlier, _ in function.next_functions]
    custom = (one for one in seen if isinstance(one, torch.autograd.function.BackwardCFunction))
    return {type(one).__name__.removesuffix("Backward") for one in custom}


def _mark_stopped_gradients(root: Any) -> None:
    """The exporter gives each run of operators under `no_grad` as one call of a subgraph."""
    for module in root.modules():
        for node in list(module.graph.nodes) if hasattr(module, "graph") else ():
            if node.target in (torch.ops.aten.detach.default, torch.ops.aten.detach_.default):
                node.target = STOP_GRADIENT
            elif str(node.target) == "wrap_with_set_grad_enabled" and not node.args[0]:
                for result in list(node.users):
                    _stop_after(result)
        if hasattr(module, "graph"):
            module.recompile()


def _stop_after(node: Any) -> None:
    readers = list(node.users)
    with node.graph.inserting_after(node):
        stopped = node.graph.call_function(STOP_GRADIENT, (node,))
    stopped.meta = dict(node.meta)
    for reader in readers:
        reader.replace_input_with(node, stopped)
