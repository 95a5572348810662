"""Reading of spectra from ENVI spectral libraries and CSV files, and their resampling to the bands of a cube."""
