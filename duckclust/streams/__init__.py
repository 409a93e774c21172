"""Clustering streams: CluStream and STREAM."""
