"""`denoise --report`: a self-contained HTML page that compares the input with the output.

`accumulator` collects the data section by section. `page` renders it, with `assessment`, `figures` and `charts`.
"""

from hsiclean.reporting.report.report import Report

__all__ = ["Report"]
