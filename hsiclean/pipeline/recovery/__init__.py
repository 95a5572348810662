"""The feature recovery stage: find the signal that denoising removed, and restore it. `recover.py` runs its steps.

Throughout this package, "whitened" values are in units of each band's noise standard deviation, and "sample indices"
are a (3, count) int array of band, row and column indices.
"""
