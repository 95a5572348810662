"""Guided denoising with coupled dictionaries (Song and Rodrigues, arXiv 1806.10678), in numpy and scipy."""
