"""Grids that cover the whole earth, so that a position's cell depends on no other row."""

from wakeline.geo.cells.grid import Grid, Near, distinct
from wakeline.geo.cells.hexagons import Hexagons
from wakeline.geo.cells.squares import Squares, covered_count

__all__ = ["Grid", "Hexagons", "Near", "Squares", "covered_count", "distinct"]
