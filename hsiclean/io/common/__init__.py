"""Code that all formats share: base classes, file names, axis orders, size limits and uncompressed I/O."""
