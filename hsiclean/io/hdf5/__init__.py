"""netCDF and HDF5 containers: one reader, a writer that copies the input, and a writer of new CF files."""
