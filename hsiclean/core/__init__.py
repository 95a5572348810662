"""Windows, tiles, masks, threads and small array helpers, independent of file formats and noise models."""
