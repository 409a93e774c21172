"""Subspace clustering, and a nearest-neighbor index partitioned by those clusters."""
