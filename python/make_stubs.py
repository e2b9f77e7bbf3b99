"""Writes the type stubs of what is made at run time: make_stubs.py FOLDER.

They are the extension's, and from the ops' declarations those of `ops` and of Tensor's methods.
"""

import dataclasses
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from nanobind.stubgen import StubGen

from shardwright import _core

# Ops and methods have names such as `float` and `slice`, so Python's own are spelled in full.
HEAD = """\
# mypy: disable-error-code="misc, overload-cannot-match, overload-overlap, override"
import builtins
from collections.abc import Sequence
from typing import Any, TypeAlias, overload

import numpy as np

from shardwright._arrays import NDArray, SupportsDLPack
from shardwright._calls import Value
from shardwright._dtype import DTypeLike
from shardwright._primitive import Primitive as Primitive
from shardwright._graph import Tensor

_Bool: TypeAlias = builtins.bool | np.bool_
_Int: TypeAlias = builtins.int | np.integer[Any]
_Number: TypeAlias = builtins.float | _Bool | _Int | np.floating[Any]
_Tensor: TypeAlias = Tensor | NDArray | SupportsDLPack
"""
TYPES = {
    "Tensor": "_Tensor",
    "Tensor | number": "_Tensor | _Number",
    "Tensor[]": "Sequence[_Tensor]",
    "Tensor...": "Sequence[_Tensor]",
    "number": "_Number",
    "bool": "_Bool",
    "int": "_Int",
    "float": "_Number",
    "str": "builtins.str",
    "int[]": "_Int | Sequence[_Int]",
    "float[]": "float | Sequence[float]",
    "pairs": "Sequence[Sequence[_Int]]",
    "dtype": "DTypeLike",
}
# The catalog takes any of several spellings. Stubs have the declared one, NumPy's and PyTorch's.
AXIS, KEEPDIMS = {"axis", "axes", "dim", "dims"}, {"keepdims", "keepdim", "keep_dims"}
SPELLINGS = [("axis", "keepdims"), ("dim", "keepdim")]


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    kind: str
    default: str | None
    variadic: bool = False

    def __str__(self) -> str:
        if self.variadic:
            return f"*{self.name}: {'_Int' if self.kind == 'int[]' else '_Tensor'}"
        hint = TYPES[self.kind] + (" | None" if self.default == "None" else "")
        return f"{self.name}: {hint}" + ("" if self.default is None else f" = {self.default}")


def variants(declared: list[Parameter]) -> Iterator[list[Parameter]]:
    """Yields each accepted spelling of one overload's arguments."""
    yield declared
    for axis, keepdims in SPELLINGS:
        names = dict.fromkeys(AXIS, axis) | dict.fromkeys(KEEPDIMS, keepdims)
        yield [dataclasses.replace(p, name=names.get(p.name, p.name)) for p in declared]
    for place, parameter in enumerate(declared):
        if parameter.kind == "Tensor..." or (
            parameter.kind == "int[]" and parameter is declared[-1]
        ):
            variadic = dataclasses.replace(parameter, variadic=True)
            yield [*declared[:place], variadic, *declared[place + 1 :]]


def parameters_of(overload: _core.Overload) -> list[Parameter]:
    return [Parameter(p.name, p.kind, p.default) for p in overload.parameters]


def result_of(overload: _core.Overload) -> str:
    return "builtins.tuple[Tensor, ...]" if overload.gives_list else "Tensor"


def definitions(name: str, docs: dict[str, str], indent: str = "") -> str:
    """`docs` has a docstring for each signature."""
    mark = f"{indent}@overload\n" if len(docs) > 1 else ""
    return "".join(
        f"{mark}{indent}def {name}{signature}:\n{indent}    {doc!r}\n"
        for signature, doc in docs.items()
    )


def function_stub(function: _core.Callable, *, is_method: bool) -> str:
    docs: dict[str, str] = {}
    for overload in function.overloads:
        declared = parameters_of(overload)
        if is_method:
            del declared[1 if overload.reflected else 0]
        for variant in variants(declared):
            listed = ", ".join(["self"] * is_method + list(map(str, variant)))
            docs.setdefault(f"({listed}) -> {result_of(overload)}", overload.doc)
    return definitions(function.name, docs, "    " * is_method)


def class_stub(op_class: _core.Callable) -> str:
    (overload,) = op_class.overloads
    # A setting with no default may be left for the call.
    settings = [dataclasses.replace(p, default=p.default or "...") for p in parameters_of(overload)]
    docs = {
        f"({', '.join(['self', *map(str, variant)])}) -> None": overload.doc
        for variant in variants(settings)
    }
    return (
        f"class {op_class.name}(Primitive):\n    {overload.doc!r}\n"
        + definitions("__init__", docs, "    ")
        + f"    def __call__(self, /, *args: Any, **kwargs: Any) -> {result_of(overload)}: ...\n"
    )


def ops_stub() -> str:
    names = sorted(["Primitive", *(found.name for found in _core.classes() + _core.functions())])
    classes = map(class_stub, _core.classes())
    functions = (function_stub(function, is_method=False) for function in _core.functions())
    return "\n".join([HEAD, f"__all__ = {names}\n", *classes, *functions])


def methods_stub() -> str:
    methods = (function_stub(method, is_method=True) for method in _core.methods())
    return "\n".join([HEAD, "class Methods(Value):", *methods])


def core_stub() -> str:
    generator = StubGen(_core, include_docstrings=False)
    generator.put(_core)
    # The errors are named for the package, so the generator takes them for imports.
    text = re.sub(r"from shardwright import [^(\n]*(\([^)]*\))?\n", "", generator.get())
    return f"{text}\nclass Error(RuntimeError): ...\nclass PlanError(Error): ...\n"


def main() -> None:
    folder = Path(sys.argv[1])
    for name, text in (("_core", core_stub()), ("ops", ops_stub()), ("_methods", methods_stub())):
        (folder / f"{name}.pyi").write_text(text)


if __name__ == "__main__":
    main()
