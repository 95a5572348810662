"""Clustering of patch pairs by principal direction divisive partitioning."""

import math

import numpy as np

from hsiclean.denoisers.cdl.patches import normalize_vectors

POWER_ITERATIONS = 4


def cluster_features(features: np.ndarray, cluster_size: int) -> np.ndarray:
    """Split `features` recursively at the median along the principal axis of each cluster.

    All clusters have the same size, so that they can be coded in one batch. For that, a few members occur twice.

    Parameters
    ----------
    features : (count, length) float array.
    cluster_size : approximate number of members per cluster.

    Returns
    -------
    (clusters, members) integer array of indices into `features`.
    """
    level_count = max(round(math.log2(len(features) / cluster_size)), 0)
    cluster_count = 2**level_count
    padded_count = math.ceil(len(features) / cluster_count) * cluster_count
    members = (np.arange(padded_count) * len(features) // padded_count)[None]
    for _ in range(level_count):
        order = _project_on_principal_axis(features[members]).argsort(1)
        members = np.take_along_axis(members, order, 1).reshape(2 * len(members), -1)
    return members


def _project_on_principal_axis(clusters: np.ndarray) -> np.ndarray:
    """Center `clusters` (clusters, members, length) in place, and return the members' scores by power iteration."""
    clusters -= clusters.mean(1, keepdims=True)
    farthest_member = np.einsum("cml,cml->cm", clusters, clusters).argmax(1)
    scores = clusters @ clusters[np.arange(len(clusters)), farthest_member, :, None]
    for _ in range(POWER_ITERATIONS):
        axes = normalize_vectors(normalize_vectors(scores.transpose(0, 2, 1)) @ clusters)
        scores = clusters @ axes.transpose(0, 2, 1)
    return scores[:, :, 0]
