"""Detection of ancillary bands: quality flags, classes, terrain, angles, indices and coordinates in a spectral cube."""
