"""The `map` output."""

from wakeline.connectors.map.output import MapOutput

__all__ = ["MapOutput"]
