"""Runs PyTorch's exporter, and has it decompose the operators that we do not translate."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch._export.verifier import SpecViolationError
from torch.export.graph_signature import OutputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from shardwright._torch import aliases, sandbox, tracing
from shardwright._torch.example import Example, output_names, refuse_fakes
from shardwright._torch.table import TRANSLATIONS


@dataclasses.dataclass(frozen=True)
class Exported:
    """Programs with no writes in place, which return the new state beside their outputs."""

    example: Example
    program: Any  # In the mode that the module is in.
    evaluation: Any = None  # After `eval()`, if more than dropout differs and it can be exported.
    evaluation_problem: str = ""  # Why it cannot.


def export(module: Any, example: Example, with_evaluation: bool = True) -> Exported:
    refuse_fakes(sandbox.state_of(module))
    traced = _traced(module, example)
    outline = _outline(traced)
    program = _decomposed(traced)
    if not with_evaluation or not any(layer.training for layer in module.modules()):
        return Exported(example, program)
    with sandbox.restored(module):
        module.eval()
        try:
            traced = _traced(module, example)
            is_same = _outline(traced) == outline
            return Exported(example, program, None if is_same else _decomposed(traced))
        except Exception as error:
            # Whatever the module's own code raises in this mode, it can still be trained.
            return Exported(example, program, evaluation_problem=str(error) or repr(error))


def _traced(module: Any, example: Example) -> Any:
    with _exporting(), sandbox.restored(module), tracing.watched(module):
        program = torch.export.export(module, *example.arguments(), strict=False)
    refuse_fakes(program.constants)
    return program


def _decomposed(program: Any) -> Any:
    with _exporting():
        aliases.make_gradients_explicit(program.graph_module)
        table = torch.export.default_decompositions().materialize()
        return program.run_decompositions(
            {op: how for op, how in table.items() if str(op) not in TRANSLATIONS}
        )


def _outline(program: Any) -> list[Any]:
    """All that a traced program computes, but for whether its dropout is on."""
    outline: list[Any] = [program.call_spec.out_spec]
    for x in program.constants.values():
        outline.append((x.dtype, x.shape, x.detach().cpu().double().numpy().tobytes()))
    for node in program.graph.nodes:
        named = {one.name: x for one, x in aliases.arguments_of(node)}
        named.pop("train" if node.target is torch.ops.aten.dropout.default else "dropout_p", None)
        outline.append(
            repr((node.name, node.target, named or node.args, tracing.note_of(node).autocast))
        )
    return outline


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    try:
        with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
            warnings.simplefilter("ignore")
            yield
    except GuardOnDataDependentSymNode as error:
        raise ValueError(
            "the module's control flow depends on data, and a graph is the same in every step. "
            "Choose with torch.where instead. PyTorch's error, above, has the line"
        ) from error
    except (RuntimeError, AssertionError, KeyError, SpecViolationError) as error:
        hint = ". Turn the model's use_cache off" if "Cache'> in output" in str(error) else ""
        raise ValueError(f"PyTorch cannot export the module{hint}: {error}") from error


def inputs_of(program: Any, *kinds: Any) -> list[tuple[Any, Any]]:
    """The specification and the node of each input of those kinds."""
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(program.graph_signature.input_specs, nodes, strict=True)
    return [(spec, node) for spec, node in pairs if spec.kind in kinds]


def outputs_of(program: Any) -> dict[str, Any]:
    """The node of each tensor that the module returns, by name."""
    nodes = [node for _, node in _results(program, OutputKind.USER_OUTPUT)]
    return {
        name: node
        for name, node in zip(output_names(program.call_spec.out_spec), nodes, strict=True)
        if isinstance(node, torch.fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)
    }


def writes_of(program: Any) -> dict[str, Any]:
    """The node of the last value of each parameter and buffer that is written, by name."""
    found = _results(program, OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    return {spec.target: node for spec, node in found}


def _results(program: Any, *kinds: Any) -> list[tuple[Any, Any]]:
    nodes = program.graph.output_node().args[0]
    pairs = zip(program.graph_signature.output_specs, nodes, strict=True)
    return [(spec, node) for spec, node in pairs if spec.kind in kinds]
