"""Generated point sets. Each returns the points and their true groups, with -1 for background noise."""

import numpy as np
from sklearn.datasets import make_blobs, make_circles, make_moons


def generate_moons(row_count, seed=0):
    return make_moons(row_count, noise=0.06, random_state=seed)


def generate_rings(row_count, seed=0):
    return make_circles(row_count, noise=0.04, factor=0.45, random_state=seed)


def generate_unequal_blobs(row_count, seed=0):
    sizes, centers = [row_count // 2, row_count * 3 // 10, row_count // 5], [[0, 0], [10, 1], [4, 9]]
    return make_blobs(sizes, centers=centers, cluster_std=[1.2, 0.3, 0.7], random_state=seed)


def add_background(points, truth, fraction=0.05, seed=0):
    shape = int(fraction * len(points)), points.shape[1]
    background = np.random.default_rng(seed).uniform(points.min(0), points.max(0), shape)
    return np.vstack([points, background]), np.append(truth, np.full(len(background), -1))


SHAPES = {"moons": generate_moons, "rings": generate_rings, "blobs": generate_unequal_blobs}
