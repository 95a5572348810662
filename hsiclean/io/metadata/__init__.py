"""The format-independent metadata of a cube: georeferencing, spectral calibration, masks and tags."""
