"""ONNX models as graphs, and ONNX's operators as a library."""

import dataclasses as _dataclasses
from collections import abc as _abc
from typing import Any as _Any

from shardwright import _arrays, _checks, _core, _graph, _location

__all__ = [
    "LATEST_OPSET",
    "Attribute",
    "Model",
    "Parameter",
    "Schema",
    "apply",
    "check_op",
    "load",
    "operators",
    "schema",
]

LATEST_OPSET: int = _core.onnx_opset()

_Named = _abc.Mapping[str, _Any]


@_dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """An imported file. Its inputs, outputs, parameters and nodes have the names in the file."""

    graph: _graph.Graph
    inputs: list[_graph.Tensor]
    outputs: list[_graph.Tensor]
    _handle: _core.OnnxModel = _dataclasses.field(repr=False)

    def save(self, path: _checks.PathLike, parameters: _Named | None = None) -> None:
        """Writes the file that was loaded, with `parameters`, such as `job.parameters()`.

        Those that were added to the graph after loading are left out.
        """
        values = _entries(parameters, "parameters", _arrays.to_core)
        self._handle.save(_checks.path(path, "path"), values)


def load(
    path: _checks.PathLike,
    example_inputs: _Named | None = None,
    *,
    dims: _abc.Mapping[str, int] | None = None,
    batch_dims: _abc.Mapping[str, int | None] | None = None,
    frozen: str | _abc.Sequence[str] = (),
    trainable: str | _abc.Sequence[str] = (),
    tied: str | _abc.Sequence[str] = (),
    untied: str | _abc.Sequence[str] = (),
    detached: str | _abc.Sequence[str] = (),
    differentiable: str | _abc.Sequence[str] = (),
    seed: int = 0,
) -> Model:
    """Reads an ONNX file. Whatever cannot be imported is a ValueError that names the cause.

    `example_inputs` fixes dynamic shapes, and the values of inputs that are themselves shapes or
    axes. `dims` fixes dynamic dimensions by their names. `batch_dims` says where an input's batch
    is.

    The rest are shell patterns. The weights of the file's source train, unless `frozen` names them,
    and so does whatever `trainable` names. `tied` and `untied` say whether equal tensors are one
    weight. Nodes that `detached` names pass no gradient, and `differentiable` confirms that a node
    has its operator's. Where the file leaves any of this in doubt, planning with an optimizer is a
    PlanError that names the tensors or nodes, and the argument.
    """

    def batch_dim(dim: object, what: str) -> int | None:
        return None if dim is None else _checks.integer(dim, what, 32)

    options = _core.OnnxOptions(
        _entries(example_inputs, "example_inputs", _arrays.to_core),
        _entries(dims, "dims", _checks.integer),
        _entries(batch_dims, "batch_dims", batch_dim),
        _patterns(frozen, "frozen"),
        _patterns(trainable, "trainable"),
        _patterns(tied, "tied"),
        _patterns(untied, "untied"),
        _checks.integer(seed, "seed", signed=False),
        _patterns(detached, "detached"),
        _patterns(differentiable, "differentiable"),
    )
    model = _core.OnnxModel(_checks.path(path, "path"), options, _location.here())
    graph = _graph.of(model.graph)
    inputs, outputs = (list(map(graph._tensor, side)) for side in (model.inputs, model.outputs))
    return Model(graph, inputs, outputs, model)


@_dataclasses.dataclass(frozen=True)
class Parameter:
    """An operator's input or output. Those of one `type` have the same one of `dtypes`."""

    name: str
    type: str
    dtypes: tuple[str, ...]
    optional: bool
    variadic: bool


@_dataclasses.dataclass(frozen=True)
class Attribute:
    """`kind` is ONNX's, as "int" or "floats"."""

    name: str
    kind: str
    required: bool
    default: _Any


@_dataclasses.dataclass(frozen=True)
class Schema:
    """An operator's signature, which has been the same since the opset `since`."""

    name: str
    since: int
    inputs: list[Parameter]
    outputs: list[Parameter]
    attributes: dict[str, Attribute]


def operators() -> dict[str, int]:
    """Each supported operator, and the first opset in which it is."""
    return _core.onnx_operators()


def schema(op: str, opset: int = LATEST_OPSET) -> Schema:
    """ONNX's definition of a supported operator."""
    since, *sides, rows = _core.onnx_schema(_checks.text(op, "op"), _checks.integer(opset, "opset"))
    inputs, outputs = ([Parameter(*row) for row in side] for side in sides)
    return Schema(op, since, inputs, outputs, {row[0]: Attribute(*row) for row in rows})


@_location.located
def apply(
    op: str,
    /,
    *inputs: _graph.Tensor | None,
    outputs: int = 1,
    opset: int = LATEST_OPSET,
    name: str = "",
    **attributes: _Any,
) -> _Any:
    """Adds an operator to its inputs' graph, and gives a tensor or, for more `outputs`, a list.

    None leaves an input out. An input that is a shape must be a constant.
    """
    made = _node(op, inputs, attributes, outputs, opset, name).apply(_location.here())
    results = [_graph.of(handle.graph)._tensor(handle) for handle in made]
    return results[0] if outputs == 1 else results


def check_op(
    op: str,
    /,
    *inputs: _graph.Tensor | None,
    outputs: int = 1,
    opset: int = LATEST_OPSET,
    **attributes: _Any,
) -> str | None:
    """Why `apply` would refuse these, or None. The graph stays as it is."""
    return _node(op, inputs, attributes, outputs, opset, "").check() or None


def _node(
    op: str, inputs: tuple[_Any, ...], attributes: _Any, outputs: int, opset: int, name: str
) -> _core.OnnxNode:
    what = "each input"
    return _core.OnnxNode(
        _checks.text(op, "op"),
        [None if x is None else _checks.instance(x, _graph.Tensor, what)._handle for x in inputs],
        attributes,
        _checks.integer(outputs, "outputs", 31, signed=False),
        _checks.integer(opset, "opset"),
        _checks.text(name, "name"),
    )


def _entries(given: object, what: str, convert: _abc.Callable[[_Any, str], _Any]) -> _Any:
    if given is None:
        return {}
    if not isinstance(given, _abc.Mapping):
        raise TypeError(f"{what} must be a dict by name, not a {type(given).__name__}")
    return {
        _checks.text(name, f"each name in {what}"): convert(value, f'"{name}" in {what}')
        for name, value in given.items()
    }


def _patterns(given: str | _abc.Sequence[str], what: str) -> list[str]:
    return [_checks.text(one, what) for one in ([given] if isinstance(given, str) else given)]
