"""Clustering of categorical data: CACTUS, ROCK, STIRR and a mixture model."""
