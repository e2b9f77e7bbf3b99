"""Prints docs/ops.md, from the ops' declarations."""

from itertools import groupby

from shardwright import _core

HEAD = """\
# Ops

`python/make_reference.py` writes this page from the ops' declarations.

Each op is a class of `shardwright.ops`, which [can be marked](marks.md), and most are functions and
methods too. A class takes its settings in the constructor or after the inputs. A call that fits no
overload raises a `TypeError` that lists them. C++ has the same classes, and their main functions,
in `shardwright::ops`.

- Operands broadcast as in NumPy. [Element types](types.md) gives the type of each result.
- A class whose name ends in `Scalar` keeps its number in the kernel: it makes no tensor of the
  number and no converted copy of the input. Functions, operators and the plain class pick it
  for a number.
- `axis` may be written `dim`, and `keepdims` as `keepdim` or `keep_dims`. Where NumPy and PyTorch
  differ, the op's line says which it follows.
- A NumPy or DLPack array among the tensors becomes a constant.
- `x[...]` takes integers, slices, `...`, `None` and tensors of integers, as in NumPy, but no mask.
- An id or index that is fed, or is a constant, is refused if it is out of range. One that the graph
  computes gives zeros from a look-up, and NaN from a loss.
- Every op with a float result has a gradient, but for the tables of `Rotary`.
"""

OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "&",
    "or": "|", "xor": "^", "pos": "+x", "neg": "-x", "invert": "~x", "abs": "abs(x)",
}  # fmt: skip


def listed(overload: _core.Overload) -> str:
    return ", ".join(
        p.name + ("" if p.default is None else f"={p.default}") for p in overload.parameters
    )


def cell(items: list[str]) -> str:
    return ", ".join(f"`{item}`" for item in dict.fromkeys(items)).replace("|", "\\|")


def uses(callables: list[_core.Callable], op: str) -> list[tuple[str, _core.Overload]]:
    return [(c.name, overload) for c in callables for overload in c.overloads if overload.op == op]


def row(op: _core.Overload) -> str:
    functions, signatures = [], set()
    for name, overload in uses(_core.functions(), op.op):
        is_number_first = overload.parameters[0].kind == "number"
        signature = "number, tensor" if is_number_first else listed(overload)
        functions.append(name if signature in signatures else f"{name}({signature})")
        signatures.add(signature)
    methods = [
        OPERATORS[name[2 + overload.reflected : -2]] if name.startswith("__") else f".{name}"
        for name, overload in uses(_core.methods(), op.op)
    ]
    whole = f"{op.op}({listed(op)})({', '.join(op.inputs)})"
    return f"| `{whole}` | {cell(functions + methods)} | {op.doc} |"


def main() -> None:
    print(HEAD, end="")
    ops = [op_class.overloads[0] for op_class in _core.classes()]
    for family, members in groupby(ops, lambda op: op.family):
        print(f"\n## {family}\n\n| Class | Functions and methods | Gives |\n|---|---|---|")
        print(*map(row, members), sep="\n")


if __name__ == "__main__":
    main()
