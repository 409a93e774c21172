"""Synthetic scenarios with planted changes, and counts of those that a model reports. Also used by the benchmark."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tests.support import create_table, fetch_rows

PAPER_CENTERS = np.array([[0, 15], [8, 35], [15, 0], [15, 20]], float)
CYCLE_COUNT = 8  # Long enough for several changes, and for an elimination after IDLE_CYCLES.
IDLE_CYCLES = 3  # The default of fuzzy_update.


def generate_blobs(random, centers, counts, deviations=1.0):
    centers = np.array(centers, float)
    labels = np.repeat(np.arange(len(centers)), counts)
    noise = random.normal(size=(len(labels), centers.shape[1]))
    return centers[labels] + noise * np.broadcast_to(deviations, len(centers))[labels, None]


def store_points(con, points, as_list=True):
    """Creates table t, with one list column or with a column for each dimension."""
    vectors = {"vec": pa.FixedSizeListArray.from_arrays(points.ravel(), points.shape[1])}
    create_table(con, "t", vectors if as_list else {f"x{j}": column for j, column in enumerate(points.T)})


def fit_model(con, points, arguments="", as_list=True):
    """Stores `points` as table t and their model as table m."""
    store_points(con, points, as_list)
    con.execute(f"CREATE OR REPLACE TABLE m AS FROM fuzzy_fit('t'{arguments and ', '}{arguments})")


def update_model(con, points, arguments="", as_list=True):
    """Runs a cycle on table m, and returns its events by cluster."""
    store_points(con, points, as_list)
    con.execute(f"CREATE OR REPLACE TABLE m AS FROM fuzzy_update('t', 'm'{arguments and ', '}{arguments})")
    return dict(fetch_rows(con, "SELECT cluster, event FROM fuzzy_history('m') QUALIFY cycle = max(cycle) OVER ()"))


def run_paper_cycles(con, arguments="", seed=0):
    """Returns the events of the paper's three cycles, in the order of PAPER_CENTERS and then the new class."""
    random, shifted = np.random.default_rng(seed), PAPER_CENTERS[:3] + np.array([2, 0])
    fit_model(con, generate_blobs(random, PAPER_CENTERS, 500, 2), "k := 4")
    clusters = [*find_nearest_clusters(con, PAPER_CENTERS), 5]
    batches = [(shifted, 200), ([[45, 15]], 500), ([*shifted, [45, 15]], 150)]
    cycles = [update_model(con, generate_blobs(random, centers, count, 2), arguments) for centers, count in batches]
    return [[events[cluster] for cluster in clusters if cluster in events] for events in cycles]


def find_nearest_clusters(con, points):
    clusters, centers = zip(*fetch_rows(con, "SELECT cluster, center FROM m"), strict=True)
    return [clusters[np.linalg.norm(np.array(centers) - point, axis=1).argmin()] for point in points]


def _draw_separated_center(random, centers, dimension_count, min_distance):
    """Returns a point 1 to 4 times `min_distance` from one of `centers`, and at least `min_distance` from all."""
    while True:
        direction = random.normal(size=dimension_count)
        origin = centers[random.integers(len(centers))] if len(centers) else np.zeros(dimension_count)
        center = origin + direction / np.linalg.norm(direction) * min_distance * random.choice([1, 1, 1.5, 2, 4])
        if all(np.linalg.norm(center - other) >= min_distance - 1e-9 for other in centers):
            return center


class ScenarioConfig(NamedTuple):
    """The distribution of a scenario's groups. Distances are in typical deviations."""

    draw_noise: Callable = lambda random, size: random.normal(size=size)  # With variance 1.
    group_count_range: tuple = (2, 6)
    size_range: tuple = (40, 200)  # A group's rows per cycle.
    deviation_range: tuple = (0.7, 1.3)
    aspect_ratio: float = 1  # A group's longest axis over its shortest. The axes are rotated at random.
    min_distance: float = 8  # Between group centers.
    outlier_fraction: float = 0  # Of a batch, which has at least two outliers.
    size_variation: float = 1  # A group's size varies by up to this factor either way between cycles.
    transform_points: Callable = lambda points: points


CONFIGS = {
    "round": ScenarioConfig(),
    "stretched": ScenarioConfig(aspect_ratio=4),
    "heavy tails": ScenarioConfig(draw_noise=lambda random, size: random.standard_t(4, size) / 2**0.5),
    "5% noise": ScenarioConfig(outlier_fraction=0.05),
    "close": ScenarioConfig(min_distance=6),
    "small": ScenarioConfig(size_range=(15, 50)),
    "tight and wide": ScenarioConfig(deviation_range=(0.3, 1.6), min_distance=10),
}
# No rule or constant was tuned on these.
HELD_OUT_CONFIGS = {
    "boxes": ScenarioConfig(draw_noise=lambda random, size: random.uniform(-(3**0.5), 3**0.5, size)),
    "skewed": ScenarioConfig(draw_noise=lambda random, size: (random.gamma(3, size=size) - 3) / 3**0.5),
    "whole numbers": ScenarioConfig(transform_points=np.round),
    "swinging sizes": ScenarioConfig(size_range=(60, 200), size_variation=2),
    "many groups": ScenarioConfig(group_count_range=(10, 20)),
    "large": ScenarioConfig(size_range=(300, 3000), aspect_ratio=2, outlier_fraction=0.01),
}


class Scenario:
    """Generates batches from groups in 2 to 20 dimensions that appear, move and disappear."""

    def __init__(self, seed, config):
        self.random, self.config = np.random.default_rng(seed), config
        self.dimension_count = int(self.random.integers(2, 21))
        self.centers, self.sizes, self.axes, self.last_cycle_by_group = [], [], [], {}
        for _ in range(self.random.integers(*config.group_count_range, endpoint=True)):
            self.add_group()

    @property
    def active_groups(self):
        return [group for group in range(len(self.centers)) if group not in self.last_cycle_by_group]

    def add_group(self):
        random, config, d = self.random, self.config, self.dimension_count
        self.centers.append(_draw_separated_center(random, self.centers, d, config.min_distance))
        self.sizes.append(random.integers(*config.size_range, endpoint=True))
        rotation = np.linalg.qr(random.normal(size=(d, d)))[0] if config.aspect_ratio > 1 else np.eye(d)
        lengths = np.geomspace(1, config.aspect_ratio, d)
        deviation = random.uniform(*config.deviation_range)
        self.axes.append(deviation * (lengths / np.sqrt(np.mean(lengths**2)))[:, None] * rotation)

    def generate_batch(self, with_outliers=True):
        random, config, parts = self.random, self.config, []
        for group in self.active_groups:
            count = round(self.sizes[group] * config.size_variation ** random.uniform(-1, 1))
            noise = config.draw_noise(random, (count, self.dimension_count))
            parts.append(self.centers[group] + noise @ self.axes[group])
        points = np.vstack(parts)
        shape = with_outliers * max(2, round(config.outlier_fraction * len(points))), self.dimension_count
        outliers = random.uniform(points.min(0) - config.min_distance, points.max(0) + config.min_distance, shape)
        return config.transform_points(np.vstack([points, outliers]))

    def apply_random_changes(self, cycle):
        """Returns the (event type, group) pairs expected in this cycle. A move has a length of 1.5 to 3, and an
        elimination is expected IDLE_CYCLES after the group's last rows."""
        random, centers = self.random, self.centers
        expected = {
            ("elimination", group) for group, last in self.last_cycle_by_group.items() if cycle == last + IDLE_CYCLES
        }
        if random.random() < 0.25 and len(self.active_groups) > 1 and cycle + IDLE_CYCLES <= CYCLE_COUNT + 1:
            self.last_cycle_by_group[int(random.choice(self.active_groups))] = cycle - 1
        if random.random() < 0.5:
            group, direction = int(random.choice(self.active_groups)), random.normal(size=self.dimension_count)
            center = centers[group] + direction / np.linalg.norm(direction) * random.uniform(1.5, 3)
            other_centers = np.delete(centers, group, 0)
            if all(np.linalg.norm(center - other) >= 0.8 * self.config.min_distance for other in other_centers):
                centers[group] = center
                expected.add(("move", group))
        if random.random() < 0.3:
            self.add_group()
            expected.add(("creation", len(centers) - 1))
        return expected


def run_scenario(con, seed, config=CONFIGS["round"], with_changes=True, cycle_count=CYCLE_COUNT, arguments=""):
    """Runs one random scenario. Returns event counts by type ("creation", "move", "elimination") and category
    ("planted", "detected", "false_positive").

    Odd seeds use separate columns, which the fit standardizes.
    """
    scenario, as_list = Scenario(seed, config), seed % 2 == 0
    fit_model(con, scenario.generate_batch(with_outliers=False), f"k := {len(scenario.centers)}", as_list)
    cluster_by_group, counts = dict(enumerate(find_nearest_clusters(con, scenario.centers))), Counter()
    for cycle in range(1, cycle_count + 1):
        planted = scenario.apply_random_changes(cycle) if with_changes else set()
        store_points(con, scenario.generate_batch(), as_list)
        options = f"repeats := 'absorb'{arguments and ', '}{arguments}"  # Rounded rows have no id, and can be equal.
        con.execute(f"CREATE OR REPLACE TABLE m AS FROM fuzzy_update('t', 'm', {options})")
        sql = f"SELECT cluster, event, center, drifted FROM fuzzy_history('m') WHERE cycle = {cycle}"
        for cluster, event, center, has_drifted in fetch_rows(con, sql):
            distances = np.linalg.norm(np.array(scenario.centers) - center, axis=1)
            if event == "created" and distances.min() < 3:
                cluster_by_group.setdefault(int(distances.argmin()), cluster)
            if (
                event_type := "move"
                if has_drifted
                else {"created": "creation", "eliminated": "elimination", "merged": "merge"}.get(event)
            ):
                group = next((group for group in cluster_by_group if cluster_by_group[group] == cluster), None)
                counts[event_type, "detected" if (event_type, group) in planted else "false_positive"] += 1
        counts.update((event_type, "planted") for event_type, _ in planted)
    return counts


def sum_event_counts(counts):
    """Returns the totals of planted, detected and false positive events in a result of `run_scenario`."""
    categories = ("planted", "detected", "false_positive")
    return [sum(count for key, count in counts.items() if key[1] == category) for category in categories]
