"""Zarr stores, with the conventions of xarray."""
