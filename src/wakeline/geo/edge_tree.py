"""Boxes around runs of a piece's edges, so that the nearest is found among few.

The tree is a heap: node 1 is the root, node n holds 2n and 2n + 1, and the second half are leaves.
"""

import math

import numpy as np

from wakeline.core.kernel import Floats, Ints, Record, inline
from wakeline.geo.cover import Store, edge_ends
from wakeline.geo.distance import eastward
from wakeline.geo.edge_distance import Scales, edge_distance, least_scales, nearest_on_map

_EDGES_A_LEAF = 8
# A search keeps at most one node of each level waiting.
MOST_WAITING = 32


def node_counts(vertices: Ints) -> Ints:
    return 2 * np.ceil(vertices / _EDGES_A_LEAF).astype(np.int64)


@inline
def fill_tree(store: Store, piece: Record) -> None:
    nodes, leaves = store.nodes[piece["first_node"] :], _leaves(piece)
    for node in range(2 * leaves - 1, 0, -1):
        nodes[node, 0] = nodes[node, 1] = math.inf
        nodes[node, 2] = nodes[node, 3] = -math.inf
        if node < leaves:
            for child in (2 * node, 2 * node + 1):
                _widen(nodes, node, nodes[child, 0], nodes[child, 1])
                _widen(nodes, node, nodes[child, 2], nodes[child, 3])
            continue
        edges = _edges(piece, node - leaves)
        for vertex in range(edges.start, edges.stop + 1):
            _widen(nodes, node, store.xy[vertex, 0], store.xy[vertex, 1])


@inline
def to_nearest_edge(
    store: Store, piece: Record, x: float, y: float, limit: float, waiting: Ints
) -> float:
    """Metres; if that is beyond the limit, any greater number. `waiting` is scratch."""
    nodes, leaves = store.nodes[piece["first_node"] :], _leaves(piece)
    least, scales = math.inf, least_scales(y, limit)
    waiting[0], count = 1, 1
    while count:
        count -= 1
        node = waiting[count]
        squared = _to_node(nodes, node, x, y, scales)
        while node < leaves and squared <= limit * limit:
            one = _to_node(nodes, 2 * node, x, y, scales)
            other = _to_node(nodes, 2 * node + 1, x, y, scales)
            node, squared = 2 * node + (other < one), min(one, other)
            waiting[count] = node ^ 1
            count += max(one, other) <= limit * limit
        if squared <= limit * limit:
            least = min(least, _to_run(store, _edges(piece, node - leaves), x, y, limit, scales))
            if least < limit:
                limit, scales = least, least_scales(y, least)
    return least


@inline
def to_box(x: float, y: float, box: tuple[float, float, float, float], scales: Scales) -> float:
    """The squared distance on a flat map."""
    west, south, east, north = box
    half = (east - west) / 2
    across = max(abs(eastward(x, west + half)) - half, 0.0) * scales[0]
    up = max(south - y, y - north, 0.0) * scales[1]
    return across * across + up * up


@inline
def _to_run(store: Store, edges: range, x: float, y: float, limit: float, scales: Scales) -> float:
    """The edge that is nearest on a flat map is measured first, which mostly rules out the rest."""
    nearest, first, second = -1, math.inf, math.inf
    for edge in edges:
        if store.starts_edge[edge]:
            squared = nearest_on_map(x, y, edge_ends(store, edge), scales)[0]
            nearest = edge if squared < first else nearest
            first, second = min(first, squared), min(second, max(first, squared))
    if first > limit * limit:
        return math.inf
    least = edge_distance(x, y, edge_ends(store, nearest), limit)
    if second < least * least:
        for edge in edges:
            ends, limit = edge_ends(store, edge), min(limit, least)
            is_other = store.starts_edge[edge] and edge != nearest
            if is_other and nearest_on_map(x, y, ends, scales)[0] < limit * limit:
                least = min(least, edge_distance(x, y, ends, limit))
    return least


@inline
def _to_node(nodes: Floats, node: int, x: float, y: float, scales: Scales) -> float:
    return to_box(x, y, (nodes[node, 0], nodes[node, 1], nodes[node, 2], nodes[node, 3]), scales)


@inline
def _leaves(piece: Record) -> int:
    return int((piece["vertices"] + _EDGES_A_LEAF - 1) // _EDGES_A_LEAF)


@inline
def _edges(piece: Record, leaf: int) -> range:
    first = piece["first_vertex"] + leaf * _EDGES_A_LEAF
    return range(first, min(first + _EDGES_A_LEAF, piece["first_vertex"] + piece["vertices"] - 1))


@inline
def _widen(nodes: Floats, node: int, x: float, y: float) -> None:
    nodes[node, 0], nodes[node, 1] = min(nodes[node, 0], x), min(nodes[node, 1], y)
    nodes[node, 2], nodes[node, 3] = max(nodes[node, 2], x), max(nodes[node, 3], y)
