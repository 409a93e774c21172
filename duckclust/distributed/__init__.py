"""Fits and labels Parquet files on a Dask cluster. Requires the `distributed` extra."""

from duckclust.distributed.dataset import Dataset

__all__ = ["Dataset"]
