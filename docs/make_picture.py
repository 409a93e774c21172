"""Writes docs/shapelets.png, the plot in the README."""

from pathlib import Path

import duckclust
from duckclust import demo, plot

con = duckclust.connect()
demo.create_tables(con)
con.execute("CREATE TABLE model AS FROM ushapelet_fit('trace', k := 4)")
figure = plot.series(con, "trace", "model")
figure.set_size_inches(8, 5)
figure.savefig(Path(__file__).with_name("shapelets.png"), dpi=90)
