"""Joins videos, methods and a sink: plan, then tasks, then a Dask cluster. Only this package knows Dask."""
