"""ArcGIS's FeatureServer and StreamServer."""
