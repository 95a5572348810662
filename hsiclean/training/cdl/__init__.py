"""Training of coupled dictionaries."""
