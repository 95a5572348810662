"""Training of DIBD networks and coupled dictionaries."""
