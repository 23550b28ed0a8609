"""Lines as a directed graph.

An *edge* is a stretch between two nodes, and an *arc* one way along it. Edge `e` has the arcs `2e`,
in the direction of its line, and `2e + 1`. So `arc ^ 1` is the way back.
"""

import hashlib
from threading import Lock
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import polars as pl

from wakeline.core import heap
from wakeline.geo.geodesic import DEGREE
from wakeline.plugin import Flags, Floats, Indexes, Ints, Records
from wakeline.tools.snapping.junctions import components, cuts_and_nodes
from wakeline.tools.snapping.lines import Lines, StretchIndex

_ARC = np.dtype(
    [
        # Where it ends.
        ("x", np.float64),
        ("y", np.float64),
        ("length", np.float32),
        # Metres along its line at which it starts.
        ("along", np.float32),
        ("line", np.int32),
        # The arcs that go on from it are `exits[first_exit:end_exit]`.
        ("first_exit", np.int32),
        ("end_exit", np.int32),
        # Its headings at both ends, as unit vectors.
        *((name, np.float32) for name in ("start_east", "start_north", "end_east", "end_north")),
        ("is_open", np.bool_),
    ],
    align=True,
)
# A heading is taken over this many metres, since the very end of a line is often crooked.
_HEADING_M = 10.0
_MANY_PARTS = 100_000


class Graph(NamedTuple):
    """What kernels take."""

    arcs: Records
    exits: Indexes
    line_lengths: Floats


class Network:
    """It never changes, so steps and threads may share it. Lines are numbered by their row."""

    def __init__(self, lines: Lines, allowed: Flags, reach: float) -> None:
        """`allowed` says for each line whether it may be driven forwards, and backwards."""
        self._lines = lines
        self.bounds = lines.x.min(), lines.y.min(), lines.x.max(), lines.y.max()
        _return_memory(lines)
        cuts, nodes = cuts_and_nodes(lines)
        _return_memory(lines)
        self._edges, first_cuts = lines.between(cuts)

        tails = np.column_stack([nodes[first_cuts], nodes[first_cuts + 1]]).ravel()
        heads = tails.reshape(-1, 2)[:, ::-1].ravel()
        arcs, line_lengths = self._measured(len(allowed))
        arcs["is_open"] = allowed[arcs["line"][::2]].ravel()
        arcs["is_open"] &= ~self._repeats(arcs, tails, heads)
        exits = np.flatnonzero(arcs["is_open"]).astype(np.int32)
        exits = exits[np.argsort(tails[exits], kind="stable")]
        firsts = np.concatenate([[0], np.bincount(tails[exits], minlength=len(cuts)).cumsum()])
        arcs["first_exit"], arcs["end_exit"] = firsts[heads], firsts[heads + 1]
        self.graph = Graph(arcs, exits, line_lengths)

        # Its stretches are the edges.
        is_open = arcs["is_open"][::2] | arcs["is_open"][1::2]
        self.index = StretchIndex(lines, self._edges, is_open, reach)

        piece = components(len(cuts), tails[::2], heads[::2])[tails[::2]]
        metres = np.bincount(piece, arcs["length"][::2])
        # The length of each part that connects to no other.
        self.pieces: Floats = metres[metres > 0].astype(np.float64)
        # Whatever names an arc holds only for a network with the same digest.
        self.digest = hashlib.sha256(arcs.view(np.uint8).data).digest()

    def places(self, spots: Records) -> tuple[Floats, Floats, Floats, Indexes]:
        """Their longitudes, latitudes, metres along their lines, and those lines."""
        edges, arcs = self._edges[spots["stretch"]], self.graph.arcs[2 * spots["stretch"]]
        offsets = spots["offset"].astype(np.float64)
        x, y = self._lines.points_at(np.minimum(edges["start"] + offsets, edges["end"]))
        return x, y, arcs["along"] + offsets, arcs["line"]

    def _measured(self, count: int) -> tuple[Records, Floats]:
        """The arcs, with all but their connections, and the length of each line."""
        lines, start, end = self._lines, self._edges["start"], self._edges["end"]
        row, length = lines.row[lines.part_at(start)], end - start
        before = np.cumsum(length) - length
        along = before - before[np.searchsorted(row, row)]
        arcs, inset = np.zeros(2 * len(row), _ARC), np.minimum(length, _HEADING_M)
        forth, back = arcs[::2], arcs[1::2]
        forth["line"] = back["line"] = row
        forth["length"] = back["length"] = length
        forth["along"], back["along"] = along, along + length
        for ending, starting, tip, near in (
            (forth, back, end, end - inset),
            (back, forth, start, start + inset),
        ):
            (x, y), (near_x, near_y) = lines.points_at(tip), lines.points_at(near)
            angle = np.arctan2(y - near_y, (x - near_x) * np.cos(y * DEGREE))
            ending["x"], ending["y"] = x, y
            ending["end_east"], ending["end_north"] = np.cos(angle), np.sin(angle)
            starting["start_east"], starting["start_north"] = -np.cos(angle), -np.sin(angle)
        return arcs, np.bincount(row, length, count).astype(np.float64)

    def _repeats(self, arcs: Records, tails: Ints, heads: Ints) -> Flags:
        """Of a street that is there twice only the first counts, so that a way keeps to one."""
        x, y = self._lines.points_at((self._edges["start"] + self._edges["end"]) / 2)
        middles = ((each * 1e5).round().astype(np.int32).repeat(2) for each in (x, y))
        # The two ways round a loop have the same ends.
        turn = np.where(tails == heads, np.arange(len(arcs)) & 1, 0).astype(np.int8)
        keys = pl.DataFrame([tails, heads, *middles, turn, arcs["is_open"].copy()], orient="col")
        return ~keys.hash_rows().is_first_distinct().to_numpy()


def _return_memory(lines: Lines) -> None:
    """glibc keeps what many small shapes took, and gives large arrays other memory."""
    if len(lines.row) >= _MANY_PARTS:
        heap.trim()


_in_use: WeakValueDictionary[bytes, Network] = WeakValueDictionary()
_building = Lock()


def network_of(shapes: pl.Series, allowed: Flags, reach: float) -> Network | None:
    """None if there is no line. Steps are built again for corrections and edits, mostly with the
    same lines, so a network that is still in use is given again."""
    key = hashlib.sha256(shapes.hash().to_numpy().tobytes() + allowed.tobytes() + b"%f" % reach)
    with _building:
        network = _in_use.get(key.digest())
        if network is None and len((lines := Lines.of(shapes)).row):
            _in_use[key.digest()] = network = Network(lines, allowed, reach)
    return network
