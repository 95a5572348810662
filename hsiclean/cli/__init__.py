"""The command line. Each command parses its arguments, calls one library function, and prints the result.

Commands import the library inside their function, so that `--help` does not load NumPy.
"""
