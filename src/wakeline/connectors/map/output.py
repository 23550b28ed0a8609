from wakeline.core.location import LocationOption
from wakeline.core.output import Output


class MapOutput(Output):
    """Writes one HTML file that shows the rows on a map."""

    kind = "map"

    path: LocationOption
    """A path that ends in `.html`."""
