"""No import cycle exists between modules, counting lazy and TYPE_CHECKING imports.

import-linter's `acyclic_siblings` contract compares siblings only, so it misses a cycle between a
package's `__init__` and one of its submodules.
"""

import ast
from pathlib import Path

import networkx as nx

ROOT = Path(__file__).parents[1]
PACKAGES = ("isp2npu", "passes/isp2npu_passes", "targets/isp2npu_targets", "models/isp2npu_models")


def find_modules():
    modules = {}
    for package in (ROOT / name for name in PACKAGES):
        for path in package.rglob("*.py"):
            parts = path.relative_to(package.parent).with_suffix("").parts
            modules[".".join(parts).removesuffix(".__init__")] = path
    return modules


def iterate_imports(path, modules):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


def test_import_graph_is_acyclic():
    modules = find_modules()
    graph = nx.DiGraph(
        (importer, imported)
        for importer, path in modules.items()
        for imported in iterate_imports(path, modules)
        if imported in modules
    )
    assert graph.has_edge("isp2npu.api.compilation", "isp2npu.report"), "lazy imports are missed"
    components = nx.strongly_connected_components(graph)
    assert [sorted(component) for component in components if len(component) > 1] == []
