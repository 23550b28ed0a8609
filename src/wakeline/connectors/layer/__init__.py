"""The layers that Wakeline stores and serves, as an output and as a source."""

from wakeline.connectors.layer.output import LayerOutput
from wakeline.connectors.layer.source import LayerSource

__all__ = ["LayerOutput", "LayerSource"]
