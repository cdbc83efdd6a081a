"""Algorithms on dataflow graphs. A graph maps each node to its inputs, in topological order."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

type Graph[N: Hashable] = Mapping[N, Sequence[N]]


def get_consumers[N: Hashable](graph: Graph[N]) -> Graph[N]:
    consumers: dict[N, list[N]] = defaultdict(list)
    for node, inputs in graph.items():
        for producer in inputs:
            consumers[producer].append(node)
    return consumers


def find_reachable[N: Hashable](edges: Graph[N], starts: Iterable[N]) -> set[N]:
    """Return `starts` and every node that is reachable from them."""
    visited, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending += edges.get(node, ())
    return visited


def propagate_values[N: Hashable](graph: Graph[N], known: dict[N, int], unknown: set[N]) -> None:
    """Add to `known`, for each node of `unknown`, the value on which its inputs agree, or else its consumers."""
    order, consumers = [node for node in graph if node in unknown], get_consumers(graph)
    for edges, nodes in 2 * [(graph, order), (consumers, order[::-1])]:
        for node in nodes:
            if node not in known:
                values = {known[adjacent] for adjacent in edges.get(node, ()) if adjacent in known}
                if len(values) == 1:
                    known[node] = values.pop()
