"""The bundled models: weights, and a JSON card for each."""
