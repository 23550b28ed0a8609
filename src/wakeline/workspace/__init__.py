"""A folder of items, and the processes that run them."""
