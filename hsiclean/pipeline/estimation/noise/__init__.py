"""Estimators of each band's noise variance, and of the noise correlation between bands and between pixels."""
