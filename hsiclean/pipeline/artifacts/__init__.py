"""Sensor artifacts: dead lines, stripes, oblique stripes and periodic noise."""
