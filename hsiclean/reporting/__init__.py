"""Descriptions of a file and of a run: the summary, `hsiclean info` and the HTML report."""
