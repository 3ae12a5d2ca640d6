"""Matching of a recipe's `[nodes]` tables to the nodes of a graph."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

import onnx_graphsurgeon as gs

from isp2npu.config.recipe import Override, Recipe
from isp2npu.support.errors import InputError, suggest_choice


def find_overrides(graph: gs.Graph, recipe: Recipe) -> Iterator[tuple[gs.Node, Override]]:
    """Yield each node that a key of `recipe.nodes` matches, with that key's override.

    A key is the name of a node or of its first output. If none has that name, the key is a glob
    pattern with `*` and `?`.

    Raises:
        InputError: A key matches no node.
    """
    names = [(name, node) for node in graph.nodes for name in (node.name, node.outputs[0].name)]
    for key, override in recipe.nodes.items():
        matches = [node for name, node in names if name == key]
        matches = matches or [node for name, node in names if fnmatchcase(name, key)]
        if not matches:
            raise InputError(
                f"[nodes] names '{key}', which is not in the graph once BatchNorm and tables are "
                f"folded.{suggest_choice(key, (name for name, _ in names))}"
            )
        yield from ((node, override) for node in matches)
