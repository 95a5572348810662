"""Radiometric calibration of raw counts with dark and white references, which precedes denoising.

    reflectance = (raw - dark) / span,    span = (white - white's dark) / (exposure ratio * panel's reflectance)

A detector is one band of one column in a line scanner, and one band of one pixel in a snapshot camera.
"""
