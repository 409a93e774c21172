"""The jobs behind the subspace and search functions."""
