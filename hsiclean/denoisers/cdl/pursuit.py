"""Simultaneous orthogonal matching pursuit (SOMP) on a batch of groups. For groups of one signal it is plain OMP."""

from typing import NamedTuple

import numpy as np

# Lower bound on the norm of an atom's part orthogonal to the selected atoms. Below it, the atom amplifies noise.
MIN_ORTHOGONAL_NORM = 1e-2


class SparseCode(NamedTuple):
    """The sparse representation of groups of signals."""

    support: np.ndarray  # (groups, iterations): indices of the atoms that a group shares
    coefficients: np.ndarray  # (groups, members, iterations) float32; zero after a group has converged

    def decode(self, atoms: np.ndarray) -> np.ndarray:
        """Return the (groups, members, length) signals that the code represents in `atoms` (count, length)."""
        return self.coefficients @ atoms[self.support]


def solve_somp(signals: np.ndarray, atoms: np.ndarray, energy_bounds: np.ndarray, max_atoms: int) -> SparseCode:
    """Code each group on one support, until the sum of squares of its residual is within its bound.

    Parameters
    ----------
    signals : (groups, members, length) float32 array.
    atoms : (count, length) float32 array, whose rows have a norm of 1 or 0.
    energy_bounds : (groups,) array, in the squared units of `signals`.
    max_atoms : upper bound on the size of a support.
    """
    group_count, member_count, length = signals.shape
    support = np.zeros((group_count, max_atoms), np.intp)
    # Gram-Schmidt: an orthonormal basis of each support, its vectors in terms of the atoms, and the signals in it.
    basis = np.zeros((group_count, max_atoms, length), np.float32)
    basis_to_atoms = np.zeros((group_count, max_atoms, max_atoms), np.float32)
    coordinates = np.zeros((group_count, member_count, max_atoms), np.float32)
    active = np.flatnonzero(compute_energy(signals) > energy_bounds)
    residual = signals[active]
    rank = 0
    while rank < max_atoms and active.size:
        correlations = (residual.reshape(-1, length) @ atoms.T).reshape(len(active), member_count, -1)
        support[active, rank] = np.einsum("gma,gma->ga", correlations, correlations).argmax(1)

        selected_atoms = atoms[support[active, rank], None]
        previous_basis = basis[active, :rank]
        overlap = selected_atoms @ previous_basis.transpose(0, 2, 1)
        orthogonal_part = selected_atoms - overlap @ previous_basis
        orthogonal_norm = np.sqrt(compute_energy(orthogonal_part))
        is_independent = orthogonal_norm > MIN_ORTHOGONAL_NORM
        scale = (is_independent / np.maximum(orthogonal_norm, MIN_ORTHOGONAL_NORM))[:, None]
        direction = orthogonal_part[:, 0] * scale
        basis[active, rank] = direction
        basis_to_atoms[active, rank, :rank] = -(overlap @ basis_to_atoms[active, :rank, :rank])[:, 0] * scale
        basis_to_atoms[active, rank, rank] = scale[:, 0]

        projection = residual @ direction[:, :, None]
        coordinates[active, :, rank] = projection[:, :, 0]
        residual -= projection * direction[:, None]
        is_unconverged = (compute_energy(residual) > energy_bounds[active]) & is_independent
        active = active[is_unconverged]
        residual = residual[is_unconverged]
        rank += 1
    return SparseCode(support[:, :rank], coordinates[:, :, :rank] @ basis_to_atoms[:, :rank, :rank])


def compute_energy(groups: np.ndarray) -> np.ndarray:
    """Return the (groups,) sums of squares of the float array `groups` (groups, members, length)."""
    return np.einsum("gml,gml->g", groups, groups)
