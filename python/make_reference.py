"""Prints docs/ops.md, from the ops' declarations."""

from itertools import groupby

from shardwright import _core

HEAD = """\
# Ops

Call an op as a function (`ops.matmul(a, b)`), a method or an operator, or make an instance of its
class in order to [mark](marks.md) it: `ops.MatMul().shard(...)(a, b)`.
`python/make_reference.py` writes this page from the ops' declarations.

Each entry gives `Class(settings)(inputs)`, then its functions and operators. `.name` is both a
function and a method of tensors, and `x.name()` only a method. A function takes the inputs and then
the settings, until the entry gives another signature. A call that fits no overload raises a
`TypeError` that lists them. C++ has the classes and their main functions in `shardwright::ops`.

- A class takes its settings in the constructor or after the inputs. `axis` may be written `dim`,
  and `keepdims` as `keepdim` or `keep_dims`.
- Operands broadcast as in NumPy, and an array among them becomes a constant.
  [Element types](types.md) gives the type of each result.
- A `Scalar` class, as in `AddScalar(other)(x)`, keeps its number in the kernel, with no tensor for
  it and no converted copy of the input. `R` puts the number first. The other spellings pick it when
  they are given a number.
- `x[...]` takes integers, slices, `...`, `None` and tensors of integers, as in NumPy, but no mask.
- A fed or constant index that is out of range is refused. A computed one gives zeros from a
  look-up, and NaN from a loss.
- Every float result has a gradient, except with respect to the tables of `Rotary`.
"""

OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "&",
    "or": "|", "xor": "^", "pos": "+x", "neg": "-x", "invert": "~x", "abs": "abs(x)",
}  # fmt: skip


def listed(overload: _core.Overload) -> list[str]:
    return [p.name + ("" if p.default is None else f"={p.default}") for p in overload.parameters]


def uses(callables: list[_core.Callable], op: str) -> list[tuple[str, _core.Overload]]:
    return [(c.name, overload) for c in callables for overload in c.overloads if overload.op == op]


def signature(overload: _core.Overload) -> list[str]:
    """Without `spatial_dims`, which only repeats the number in a name such as `max_pool2d`."""
    return [p for p in listed(overload) if not p.startswith("spatial_dims=")]


def spellings(op: _core.Overload) -> list[str]:
    """The functions, methods and operators that apply an op."""
    methods = uses(_core.methods(), op.op)
    method_names = dict.fromkeys(name for name, _ in methods if not name.startswith("__"))
    function_names = set()
    found = []
    inputs = [name.removesuffix("...").replace("?", "=None") for name in op.inputs]
    previous = inputs + listed(op)
    for name, overload in uses(_core.functions(), op.op):
        function_names.add(name)
        text = f".{name}" if name in method_names else name
        if signature(overload) != previous:
            previous = signature(overload)
            text += f"({', '.join(previous)})"
        found.append(text)
    found += [f"x.{name}()" for name in method_names if name not in function_names]
    found += [
        OPERATORS[name[2 + overload.reflected : -2]]
        for name, overload in methods
        if name.startswith("__")
    ]
    return list(dict.fromkeys(found))


def entry(op: _core.Overload, scalar_forms: list[str]) -> str:
    whole = f"{op.op}({', '.join(listed(op))})({', '.join(op.inputs)})"
    names = ", ".join(f"`{name}`" for name in [whole, *scalar_forms, *spellings(op)])
    return f"- {names}: {op.doc}"


def main() -> None:
    print(HEAD, end="")
    ops = [op_class.overloads[0] for op_class in _core.classes()]
    # A form that only takes a number for one operand is listed with its plain class.
    scalar_names = {op.op for op in ops if [p.name for p in op.parameters] == ["other"]}
    plain = [op for op in ops if op.op not in scalar_names]
    for family, members in groupby(plain, lambda op: op.family):
        print(f"\n## {family}\n")
        for op in members:
            forms = (f"{op.op}Scalar", f"R{op.op}Scalar")
            print(entry(op, [name for name in forms if name in scalar_names]))


if __name__ == "__main__":
    main()
