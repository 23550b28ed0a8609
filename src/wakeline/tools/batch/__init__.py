"""What the batch tools share, and their loops."""
