"""The denoising pipeline. It works on NumPy arrays, opens no cube files, and does not import torch when it is imported.

`scene.py` splits a scene into sections, and `section.py` runs the stages on each section.
"""
