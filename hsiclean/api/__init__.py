"""The Python API: `denoise` for an array, and `denoise_file` for a file."""
