"""From checked items to a graph, with the sources loaded."""
