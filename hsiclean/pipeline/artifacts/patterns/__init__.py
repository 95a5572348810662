"""Spatially structured noise: oblique, curved or drifting stripes, and periodic noise.

Terms used in this package:

- component: an image of the whitened cube along one principal axis, so its noise has unit variance.
- noise component: a component that contains little scene. Stripes are detected in these.
- detail: a high-pass filtered and standardized component.
- trajectory: the path of one detector element across the image.
- bin: the pixels that share one value of a pattern, such as one segment of a trajectory, or one phase of a wave.
- amplitude: the per-pixel factor of a pattern, which depends on the brightness.
"""
