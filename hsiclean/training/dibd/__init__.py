"""Training of the DIBD networks."""
