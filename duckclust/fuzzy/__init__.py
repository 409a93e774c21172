"""Fuzzy c-means, and classes that follow changing data (Crespo and Weber, 2005)."""
