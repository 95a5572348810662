"""Models that denoise images of unit noise variance, and the engines that run them."""
