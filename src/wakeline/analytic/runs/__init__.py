"""`wakeline run`: batch, live, on new rows only, or on a cluster."""
