"""Stripes along columns or rows: the offset and gain errors of single detector elements.

The modules of this package speak of columns. Rows are transposed and processed in the same way. "Whitened" values are
in units of each band's noise standard deviation.
"""
