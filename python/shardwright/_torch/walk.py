"""Builds one graph from a module's exported programs, for training and for evaluation."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as trees

from shardwright import _core, ops
from shardwright._graph import Graph, Tensor
from shardwright._layer import Layer
from shardwright._location import here
from shardwright._torch import markers, modes
from shardwright._torch.calls import Calls, Unknown
from shardwright._torch.export import Exported, inputs_of, outputs_of, writes_of
from shardwright._torch.sandbox import state_of
from shardwright._torch.table import converted, in_graph, name_of, require
from shardwright._torch.tracing import note_of

aten = torch.ops.aten
DROPOUTS = (aten.dropout.default, aten.native_dropout.default)


class Walk:
    """Without `has_dropout`, every mask is its mean. `tap` may replace each node's result."""

    def __init__(
        self,
        graph: Graph,
        module: Any,
        exported: Exported,
        has_dropout: bool = True,
        tap: Callable[[Any, Tensor, bool], Tensor] | None = None,
    ) -> None:
        self._graph, self._exported = graph, exported
        self._has_dropout, self._tap = has_dropout, tap
        self._programs = [one for one in (exported.program, exported.evaluation) if one is not None]
        self._values: dict[Any, Any] = {}
        self._with_history: set[Any] = set()
        self._without_dropout: dict[Tensor, Tensor] = {}
        self._switches: dict[tuple[Tensor, Tensor | None], Tensor] = {}
        self._state: dict[str, Tensor] = {}
        self.inputs = self._add_inputs()
        self.first_names = self._add_state(module)
        self._variables = set(self._state.values())
        self._training = Calls(graph, module, self._with_history)
        self._evaluation = Calls(graph, module, self._with_history, is_evaluation=True)
        self._add_calls()
        require(not self._training.problems(), self._training.problems())
        self.outputs, self.eval_outputs = self._add_outputs()
        self.written = self._add_writes()

    @property
    def depends_on_mode(self) -> bool:
        """Whether evaluation differs from training in more than dropout and batch norm."""
        return bool(self._switches)

    @property
    def evaluation_problem(self) -> str:
        return self._exported.evaluation_problem or self._evaluation.problems()

    def _add_inputs(self) -> dict[str, Tensor]:
        example = self._exported.example
        inputs = {
            name: self._graph.input(
                name, tuple(x.shape), name_of(x.dtype), example.batch_dims[name]
            )
            for name, x in example.tensors.items()
        }
        for program in self._programs:
            nodes = [node for _, node in inputs_of(program, InputKind.USER_INPUT)]
            self._values |= zip(nodes, map(inputs.get, example.leaves), strict=True)
        return inputs

    def _add_state(self, module: Any) -> dict[str, str]:
        """Gives, for each name of a parameter or a buffer, the first that it has."""
        held = state_of(module)
        by_identity: dict[int, str] = {}
        first_names = {name: by_identity.setdefault(id(x), name) for name, x in held.items()}
        changed = set(map(first_names.get, writes_of(self._exported.program)))
        for program in self._programs:
            for spec, node in inputs_of(program, InputKind.PARAMETER, InputKind.BUFFER):
                name, x = first_names[spec.target], held[spec.target]
                if spec.persistent is False and name not in changed:
                    self._values[node] = x.detach().cpu()
                    continue
                if name not in self._state:
                    self._state[name] = self._add_variable(name, x, spec.kind)
                self._values[node] = self._state[name]
                if x.requires_grad:
                    self._with_history.add(node)
            for spec, node in inputs_of(program, InputKind.CONSTANT_TENSOR):
                self._values[node] = program.constants[spec.target].detach().cpu()
        return first_names

    def _add_variable(self, name: str, x: Any, kind: Any) -> Tensor:
        require(not x.is_meta, f'"{name}" is on the meta device, and has no values')
        value = x.detach().cpu().contiguous()
        if kind == InputKind.PARAMETER and x.is_floating_point():
            return self._graph.parameter(name, value, None, x.requires_grad)
        return self._graph.buffer(name, value)

    def _add_calls(self) -> None:
        """Each checkpointed call becomes a layer that is recomputed."""
        checkpoint = None
        with contextlib.ExitStack() as layer:
            for node, twin in modes.aligned(self._exported.program, self._exported.evaluation):
                # A view that functionalization takes again has the note of the first one.
                is_own = node is not None and not node.meta.get("is_functional_regenerated")
                if is_own and note_of(node).checkpoint != checkpoint:
                    layer.close()
                    if checkpoint := note_of(node).checkpoint:
                        layer.enter_context(self._graph.scope("", Layer().recompute()))
                self._add_call(node, twin)

    def _add_call(self, node: Any, twin: Any) -> None:
        """`node` is of the training program, and `twin` of the other. Either may be None."""
        theirs = None if twin is None else self._arguments(twin)
        if node is not None:
            args, kwargs = self._arguments(node)
            is_shared = (
                node.target is not operator.getitem
                and _has_tensors((args, kwargs))
                and _has_tensors(theirs)
            )
            if is_shared:
                args, kwargs = self._merged((args, kwargs), theirs)
            self._values[node] = self._call(node, args, kwargs)
            if is_shared:
                self._values[twin] = self._values[node]
                return
        if theirs is not None:
            self._values[twin] = self._evaluation.call(twin, *theirs)

    def _call(self, node: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if _passes_gradient(node, self._with_history):
            self._with_history.add(node)
        if not self._has_dropout:
            if node.target is aten.bernoulli.p:
                return torch.full(node.meta["val"].shape, args[1], dtype=node.meta["val"].dtype)
            rate = 1 if node.target in DROPOUTS else 4 if node.target is modes.ATTENTION else None
            if rate is not None and rate < len(args) and args[rate] < 1:
                args[rate] = 0.0
        result = self._training.call(node, args, kwargs)
        if node.target in DROPOUTS and result is not None:
            dropped = result[0] if isinstance(result, list) else result
            self._without_dropout[dropped] = self._in_evaluation(args[0])
        if self._tap and isinstance(result, Tensor) and result not in self._variables:
            return self._tap(node, result, node in self._with_history)
        return result

    def _arguments(self, node: Any) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self._value)
        return list(args), dict(kwargs)

    def _value(self, node: Any) -> Any:
        value = self._values.get(node)
        return Unknown() if value is None else value

    def _merged(self, ours: Any, theirs: Any) -> Any:
        """The arguments of a call that both modes make. Its tensors come in the same order."""
        kinds = Tensor | torch.Tensor | Unknown
        others = (x for x in trees.tree_leaves(theirs) if isinstance(x, kinds))
        return trees.tree_map(
            lambda x: self._by_mode(x, next(others)) if isinstance(x, kinds) else x, ours
        )

    def _in_evaluation(self, value: Any) -> Any:
        return self._without_dropout.get(value, value)

    def _by_mode(self, ours: Any, theirs: Any) -> Any:
        """A value that is `ours` in training, and `theirs` in evaluation."""
        if isinstance(ours, Unknown) or self._in_evaluation(ours) is self._in_evaluation(theirs):
            return ours
        are_constants = isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)
        if are_constants and torch.equal(ours, theirs):
            return ours
        ours = in_graph(self._graph, ours)
        theirs = None if isinstance(theirs, Unknown) else in_graph(self._graph, theirs)
        if (ours, theirs) not in self._switches:
            problem = self.evaluation_problem or "the module returns other results"
            refusal = f"this tensor is for training only, since after eval() {problem}"
            inputs = [x._handle for x in (ours, theirs) if x is not None]
            made = _core.if_training(inputs, refusal if theirs is None else "", here())
            self._switches[ours, theirs] = self._graph._tensor(made)
        return self._switches[ours, theirs]

    def _add_outputs(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        ours = outputs_of(self._exported.program)
        require(bool(ours), "the module returns no tensor")
        theirs = {} if self._exported.evaluation_problem else outputs_of(self._programs[-1])
        outputs, shared = {}, set()
        for name, node in ours.items():
            twin = theirs.get(name)
            if twin is not None and modes.type_of(twin) == modes.type_of(node):
                shared.add(name)
            other = self._value(twin if name in shared else None)
            outputs[name] = self._named(self._by_mode(self._value(node), other), name)
        if self.evaluation_problem:
            return outputs, {}
        return outputs, {
            name: outputs[name] if name in shared else self._named(self._value(x), f"eval.{name}")
            for name, x in theirs.items()
        }

    def _named(self, value: Any, name: str) -> Tensor:
        named: Tensor = ops.Identity().set_prim_instance_name(name)(in_graph(self._graph, value))
        return named

    def _add_writes(self) -> set[str]:
        """Gives the names of the variables that a training step changes."""
        values = {}
        for target, node in writes_of(self._exported.program).items():
            require(
                target in self.first_names,
                f'the module writes to "{target}", which is neither a parameter nor a buffer. '
                "Register it with register_buffer",
            )
            name, value = self.first_names[target], in_graph(self._graph, self._values[node])
            # A node reads the writes that were built before it, so all reads come first.
            is_other = value in self._variables and value is not self._state[name]
            values[name] = ops.identity(value) if is_other else value
        for name, value in values.items():
            # BatchNorm assigns its own.
            if value is not self._state[name]:
                ops.assign(self._state[name], converted(value, self._state[name].dtype))
        return set(values)


def _has_tensors(values: Any) -> bool:
    return any(isinstance(x, Tensor) for x in trees.tree_leaves(values))


def _passes_gradient(node: Any, with_history: set[Any]) -> bool:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor) and not value.is_floating_point():
        return False
    if node.target in (markers.STOP_GRADIENT, markers.INCOMING_GRADIENT):
        return False
    inputs = node.args[:1] if node.target is markers.OVERWRITTEN else node.all_input_nodes
    return any(one in with_history for one in inputs)
