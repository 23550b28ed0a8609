"""Sources as shapes for the map, and the fences that can be edited there."""
