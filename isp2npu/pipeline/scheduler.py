"""The pass manager: orders passes by their pre- and postconditions, and runs them."""

import re
from collections.abc import Mapping, Sequence
from itertools import permutations
from pathlib import Path

import networkx as nx
import onnx_graphsurgeon as gs

from isp2npu.config.profile import Target
from isp2npu.graph import shapes
from isp2npu.graph.convert import to_model
from isp2npu.graph.session import Session
from isp2npu.metadata import NEEDS_PASS
from isp2npu.pipeline.base import Pass
from isp2npu.pipeline.context import Context
from isp2npu.pipeline.pass_specs import NamedPass, load_pass_class, resolve_pass
from isp2npu.support import plugins, progress
from isp2npu.support.errors import InputError, PassError, get_first_line
from isp2npu.support.files import write_files

MANDATORY_PASSES = ("canonicalize", "fold-luts", "legalize", "place", "quantize")
"""The passes that every compilation runs, in order. `place` is the partitioning pass."""


def add_required_passes(
    requested: Sequence[str | Pass], target: Target, model_properties: Mapping[str, str]
) -> list[str | Pass]:
    """Return `requested`, followed by the passes that the model's metadata or `target` requires.

    Models and profiles are not trusted to run code, so they can name installed passes only, never
    a source file.
    """
    requested_names = [resolve_pass(spec).name for spec in requested]
    required_names = [*model_properties.get(NEEDS_PASS, "").split(), *target.passes]
    for name in required_names:
        plugins.load_plugin("passes", name)  # Raises InputError unless it is installed.
    return [*requested, *(name for name in required_names if name not in requested_names)]


def schedule_passes(
    requested: Sequence[str | Pass], mandatory: Sequence[str] = MANDATORY_PASSES
) -> list[NamedPass]:
    """Return the plan: the passes to run, in order.

    Args:
        requested: The user's passes. Their order is kept wherever the contracts allow it.
        mandatory: The names of the passes to add, with default options, unless they are requested.

    Returns:
        Those passes, an installed pass for each precondition that none of them ensures, and a
        rerun of each pass whose postcondition is invalidated and then required again.

    Raises:
        InputError: If a mandatory pass is requested twice, no installed pass ensures a
            precondition, or the preconditions form a cycle.
    """
    passes = [resolve_pass(spec) for spec in requested]
    requested_names = [entry.name for entry in passes]
    for name in mandatory:
        if requested_names.count(name) > 1:
            raise InputError(f"Pass '{name}' runs once. Set all its options in one --pass.")
    passes += [resolve_pass(name) for name in mandatory if name not in requested_names]
    # The loop also visits the passes that it appends, so their preconditions are met too.
    for name, instance in passes:
        for precondition in sorted(instance.requires):
            if not any(precondition in other.ensures for _, other in passes):
                passes.append(_find_provider(precondition, name))
    return _insert_reruns(_sort_topologically(passes))


def run_passes(passes: Sequence[NamedPass], graph: gs.Graph, context: Context) -> None:
    """Run `passes` on `graph` in place, validating it (and with `--dump`, saving it) after each.

    Raises:
        InputError: If a pass rejects the model or its options.
        PassError: If a pass raises any other exception, or leaves an invalid graph.
    """
    dump_paths = get_dump_paths(passes, context.recipe.dump)
    for index, entry in enumerate(passes):
        for _ in progress.track([entry], entry.name, 1):
            _run_pass(entry, graph, context)
            _validate_graph(entry, graph, context)
        if dump_paths:
            write_files({dump_paths[index]: to_model(graph).SerializeToString()})


def get_dump_paths(passes: Sequence[NamedPass], directory: str | None) -> list[Path]:
    """Return the file that `--dump` writes after each pass; nothing if `directory` is None."""
    if not directory:
        return []
    stems = (re.sub(r"[^A-Za-z0-9_-]", "-", entry.name) for entry in passes)
    return [Path(directory, f"{number:02}-{stem}.onnx") for number, stem in enumerate(stems, 1)]


def _run_pass(entry: NamedPass, graph: gs.Graph, context: Context) -> None:
    try:
        returned = entry.instance.run(graph, context)  # type: ignore[func-returns-value]
    except InputError:
        raise
    except Exception as error:
        raise PassError(
            f"Pass '{entry.name}' failed: {type(error).__name__}: {get_first_line(error)}"
        ) from error
    if returned is not None and returned is not graph:
        raise PassError(f"Pass '{entry.name}' returned a value. Edit the graph in place instead.")


def _validate_graph(entry: NamedPass, graph: gs.Graph, context: Context) -> None:
    """Infer the shapes of `graph` after the pass `entry`, and attribute any error to that pass."""
    name, instance = entry
    try:
        shapes.infer_shapes(graph, context.samples[0] if instance.disturbs else None)
        if instance.disturbs:
            # Shape inference misses some errors, such as weights with the wrong channel count.
            Session(to_model(graph), "the transformed graph", optimize=False)(context.samples[0])
    except Exception as error:
        raise PassError(f"Pass '{name}' left an invalid graph: {get_first_line(error)}") from error
    tensor_names = {tensor.name for node in graph.nodes for tensor in node.outputs}
    if removed_links := sorted(context.links.keys() - tensor_names):
        raise PassError(
            f"Pass '{name}' removed the tensor '{removed_links[0]}', which is an output of the ISP."
        )


def _find_provider(precondition: str, dependent_name: str) -> NamedPass:
    """Return the first installed pass that ensures `precondition`, with default options."""
    for name in plugins.list_names("passes"):
        if precondition in load_pass_class(name).ensures:
            return resolve_pass(name)
    raise InputError(
        f"Pass '{dependent_name}' requires '{precondition}', which no installed pass ensures."
    )


def _sort_topologically(passes: list[NamedPass]) -> list[NamedPass]:
    """Order `passes` by `requires`, then by `precedes`, then by their present order."""
    dependencies: nx.DiGraph[int] = nx.DiGraph()
    dependencies.add_nodes_from(range(len(passes)))
    instances = [entry.instance for entry in passes]
    index_pairs = list(permutations(range(len(passes)), 2))
    dependencies.add_edges_from(
        (earlier, later)
        for earlier, later in index_pairs
        if instances[earlier].ensures & instances[later].requires
    )
    if not nx.is_directed_acyclic_graph(dependencies):
        names = ", ".join(passes[edge[0]].name for edge in nx.find_cycle(dependencies))
        raise InputError(f"The requirements of these passes form a cycle: {names}.")
    for earlier, later in index_pairs:
        is_preferred = instances[earlier].precedes & instances[later].ensures
        if is_preferred and not nx.has_path(dependencies, later, earlier):
            dependencies.add_edge(earlier, later)
    return [passes[index] for index in nx.lexicographical_topological_sort(dependencies)]


def _insert_reruns(passes: list[NamedPass]) -> list[NamedPass]:
    """Before each pass that requires an invalidated property, repeat the pass that ensured it."""
    plan: list[NamedPass] = []
    invalidated: set[str] = set()
    for entry in passes:
        for precondition in sorted(entry.instance.requires & invalidated):
            plan.append(
                next(earlier for earlier in plan if precondition in earlier.instance.ensures)
            )
            invalidated.remove(precondition)
        plan.append(entry)
        invalidated = (invalidated | entry.instance.disturbs) - entry.instance.ensures
    return plan
