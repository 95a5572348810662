"""Simulation of test data, and full-reference quality metrics."""
