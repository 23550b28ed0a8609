"""Items that come through the API: their limits, their credentials, and trying them out."""
