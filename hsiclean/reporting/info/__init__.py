"""`hsiclean info`: the metadata of a file, and the per-band noise statistics that the report also shows."""
