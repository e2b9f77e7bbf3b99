"""Prints docs/operators.md from the importers' own tables."""

import textwrap
from collections.abc import Iterable

import shardwright as sw
from shardwright._torch import table, walk  # noqa: F401


def paragraph(items: Iterable[str]) -> str:
    return textwrap.fill(", ".join(items) + ".", 100, break_on_hyphens=False)


def main() -> None:
    onnx = sw.onnx.operators()
    aten = sorted({name.split(".")[1] for name in table.TRANSLATIONS})
    print(
        "# Operators that can be imported",
        "`python/make_operators.py` writes this page. [Importing](importing.md) has the limits.",
        "## ONNX",
        f"These {len(onnx)} are supported up to opset {sw.onnx.LATEST_OPSET}, from opset 1 or from "
        "the one after the name.",
        paragraph(
            f"`{name}`" if since == 1 else f"`{name}-{since}`" for name, since in onnx.items()
        ),
        "## PyTorch",
        "These of ATen, and every operator that PyTorch's exporter decomposes into them.",
        paragraph(f"`{name}`" for name in aten),
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
