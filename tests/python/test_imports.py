"""The package's modules form layers: none imports itself, however indirectly."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "python/shardwright"


def import_graph(package):
    """The modules that each one imports anywhere: at its top, in a function, or only for types."""
    files = {}
    for file in package.rglob("*.py"):
        parts = file.relative_to(package.parent).with_suffix("").parts
        files[".".join(parts).removesuffix(".__init__")] = file
    known = {*files, f"{package.name}._core"}
    graph = {}
    for module, file in files.items():
        imported = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                imported |= {name if name in known else node.module for name in names}
        graph[module] = imported & known
    return graph


def test_the_package_has_no_import_cycle():
    graph = import_graph(PACKAGE)
    assert "shardwright._primitive" in graph["shardwright._graph"]
    graphlib.TopologicalSorter(graph).prepare()


def test_a_cycle_through_a_function_and_a_type_is_found(tmp_path):
    (tmp_path / "a.py").write_text(f"def f():\n    from {tmp_path.name} import b\n")
    (tmp_path / "b.py").write_text(f"if TYPE_CHECKING:\n    from {tmp_path.name}.a import f\n")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(tmp_path)).prepare()
