"""HTTP: the API, ingest, the layer protocols and the console's files."""
