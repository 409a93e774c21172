"""Plain k-means."""
