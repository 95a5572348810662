"""Synthetic scenes and noise models, shared by `simulate`, training and the tests.

A seed must reproduce its scene and its noise, so the order of the random draws in this package is fixed.
"""
