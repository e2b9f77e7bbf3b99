"""Builds a graph from an exported program. What depends on no input or weight, PyTorch computes."""

import contextlib
import operator
import re
from collections import Counter, defaultdict
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as trees

from shardwright import ops
from shardwright._graph import Graph
from shardwright._tensor import Tensor
from shardwright._torch import elementwise, indexing, layers, losses, reductions, shapes
from shardwright._torch.export import STOP_GRADIENT, Exported
from shardwright._torch.table import TRANSLATIONS, Use, converted, in_graph, name_of, require

__all__ = ["Walk", "elementwise", "indexing", "layers", "losses", "reductions", "shapes"]

MOST_NODES_SHOWN = 5


class Walk:
    def __init__(
        self, graph: Graph, module: Any, exported: Exported, batch_dims: dict[str, int | None]
    ) -> None:
        self._graph, self._program = graph, exported.program
        self._nodes = {node.name: node for node in self._program.graph.nodes}
        self._values: dict[str, Any] = {}
        self._problems: dict[str, list[str]] = defaultdict(list)
        self._unnamed = {
            path for path, one in module.named_modules() if path and not any(one.children())
        }
        self._named_calls: set[str] = set()
        self.inputs = self._add_inputs(exported.input_names, batch_dims)
        self.first_names = self._add_state(module)
        for node in self._nodes.values():
            if node.op == "call_function":
                self._values[node.name] = self._call(node)
        self._report()
        self.outputs = self._add_outputs(exported.output_names)

    def _specs(self, *kinds: Any) -> list[Any]:
        signature = self._program.graph_signature
        return [one for one in signature.input_specs + signature.output_specs if one.kind in kinds]

    def _add_inputs(self, names: list[str], batch_dims: dict[str, int | None]) -> list[Tensor]:
        nodes = [self._nodes.get(spec.arg.name) for spec in self._specs(InputKind.USER_INPUT)]
        fed = {
            name: node
            for name, node in zip(names, nodes, strict=True)
            if node is not None and isinstance(node.meta.get("val"), torch.Tensor)
        }
        for name in batch_dims.keys() - fed.keys():
            raise ValueError(f'batch_dims names "{name}", but the inputs are: {", ".join(fed)}')
        examples = {name: node.meta["val"] for name, node in fed.items()}
        # The batch is the size that most inputs begin with.
        sizes = Counter(x.shape[batch_dims.get(n) or 0] for n, x in examples.items() if x.ndim)
        for name, x in examples.items():
            is_batch = x.ndim > 0 and x.shape[0] == sizes.most_common(1)[0][0]
            self._values[fed[name].name] = self._graph.input(
                name,
                tuple(x.shape),
                name_of(x.dtype),
                batch_dims.get(name, 0 if is_batch else None),
            )
        return [self._values[node.name] for node in fed.values()]

    def _add_state(self, module: Any) -> dict[str, str]:
        """Gives, for each name of a parameter or a buffer, the first that it has."""
        held = dict(module.named_parameters(remove_duplicate=False))
        held |= dict(module.named_buffers(remove_duplicate=False))
        by_identity: dict[int, str] = {}
        first_names = {name: by_identity.setdefault(id(x), name) for name, x in held.items()}
        changed = {spec.target for spec in self._specs(OutputKind.BUFFER_MUTATION)}
        self._state: dict[str, Tensor] = {}
        for spec in self._specs(InputKind.PARAMETER, InputKind.BUFFER):
            name, x = first_names[spec.target], held[spec.target]
            if spec.persistent is False and spec.target not in changed:
                self._values[spec.arg.name] = x.detach().cpu()
                continue
            if name not in self._state:
                require(not x.is_meta, f'"{name}" is on the meta device, and has no values')
                value = x.detach().cpu().contiguous()
                if spec.kind == InputKind.PARAMETER and x.is_floating_point():
                    self._state[name] = self._graph.parameter(name, value, None, x.requires_grad)
                else:
                    self._state[name] = self._graph.buffer(name, value)
            self._values[spec.arg.name] = self._state[spec.target] = self._state[name]
        for spec in self._specs(InputKind.CONSTANT_TENSOR):
            self._values[spec.arg.name] = self._program.constants[spec.target].detach().cpu()
        return first_names

    def _add_outputs(self, names: list[str]) -> list[Tensor]:
        outputs = []
        for name, spec in zip(names, self._specs(OutputKind.USER_OUTPUT), strict=True):
            value = in_graph(self._graph, self._values.get(spec.arg.name))
            if isinstance(value, Tensor):
                outputs.append(ops.Identity().set_prim_instance_name(name)(value))
        require(bool(outputs), "the module returns no tensor")
        for spec in self._specs(OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            # BatchNorm assigns its own.
            variable, value = (
                self._state[spec.target],
                in_graph(self._graph, self._values[spec.arg.name]),
            )
            if value is not variable:
                ops.assign(variable, converted(value, variable.dtype))
        return outputs

    def _call(self, node: Any) -> Any:
        """None stands for what could not be translated."""
        name, results = str(node.target), node.meta.get("val")
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self._value)
        if node.target is operator.getitem:
            return None if isinstance(args[0], _Unknown) else args[0][args[1]]
        if name.startswith(("aten._assert", "aten.sym_constrain")):
            return None
        try:
            require(
                not isinstance(node.target, torch._ops.HigherOrderOperator),
                "control flow that depends on data",
            )
            leaves = trees.tree_leaves((args, kwargs))
            is_unknown = any(isinstance(x, _Unknown) for x in leaves)
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if not is_random and not any(isinstance(x, Tensor | _Unknown) for x in leaves):
                on_host = kwargs | {"device": "cpu"} if "device" in kwargs else kwargs
                return node.target(*args, **on_host)
            if not _is_fixed(results):
                require(is_unknown, "its result is a number or a shape that depends on data")
            elif node.target is STOP_GRADIENT:
                return None if is_unknown else ops.detach(args[0])
            else:
                require(name in TRANSLATIONS, "")
                if not is_unknown:
                    return self._translate(node, args, kwargs)
        except (TypeError, ValueError) as error:
            reason = re.sub(r"^\S+:\d+: ", "", str(error))
            path = _module_call(node)[1]
            self._problems[name.removesuffix(".default") + (reason and f" ({reason})")].append(
                f"{path}.{node.name}" if path else node.name
            )
        return None

    def _value(self, node: Any) -> Any:
        value = self._values.get(node.name)
        return _Unknown() if value is None else value

    def _translate(self, node: Any, args: Any, kwargs: Any) -> Any:
        translation = TRANSLATIONS[str(node.target)]
        rest = node.target._schema.arguments[len(args) :]
        args = [*args, *(kwargs.get(one.name, one.default_value) for one in rest)]
        call, scope = _module_call(node)
        layer = ""
        if translation.is_layer and scope in self._unnamed and call not in self._named_calls:
            self._named_calls.add(call)
            scope, _, layer = scope.rpartition(".")
        expected = node.meta["val"]
        is_list = isinstance(expected, list | tuple)
        use = Use(self._graph, expected[0] if is_list else expected, layer)
        with self._graph.scope(scope) if scope else contextlib.nullcontext():
            if not translation.sees_constants:
                args = trees.tree_map(use.tensor, args)
            made = translation.function(use, *args)
            results = list(made) if isinstance(made, list | tuple) else [made]
            if not use.is_named and not any(results[0] is x for x in trees.tree_leaves(args)):
                use.named(results[0])
            if not is_list:
                return _checked(results[0], expected)
            results += [None] * (len(expected) - len(results))
            for reader in node.users:
                index = reader.args[1]
                require(results[index] is not None or not reader.users, f"its result {index}")
            return [
                None if y is None else _checked(y, x)
                for y, x in zip(results, expected, strict=True)
            ]

    def _report(self) -> None:
        lines = []
        for problem, nodes in self._problems.items():
            more = len(nodes) - MOST_NODES_SHOWN
            shown = ", ".join(nodes[:MOST_NODES_SHOWN])
            lines.append(f"\n  {problem}: {shown}" + (f" and {more} more" if more > 0 else ""))
        require(
            not lines, "the module uses what is not supported, at these nodes:" + "".join(lines)
        )


class _Unknown:
    """What a node that was refused would have given."""


def _is_fixed(results: Any) -> bool:
    return all(
        x is None or (isinstance(x, torch.Tensor) and all(type(size) is int for size in x.shape))
        for x in trees.tree_leaves(results)
    )


def _module_call(node: Any) -> tuple[str, str]:
    """The innermost module that was running: a key for that call of it, and its path."""
    stack = node.meta.get("nn_module_stack") or {"": ("", "")}
    key = next(reversed(stack))
    return key, stack[key][0]


def _checked(ours: Tensor, theirs: Any) -> Tensor:
    shape = tuple(theirs.shape)
    require(ours.shape == shape, f"it gives the shape {shape}, and our op {ours.shape}")
    return converted(ours, name_of(theirs.dtype))
