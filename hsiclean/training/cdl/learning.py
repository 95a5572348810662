"""Online dictionary learning (Mairal et al., 2010) on clean patch pairs: lasso coding, and block coordinate descent."""

import numpy as np
from scipy import sparse

from hsiclean.denoisers.cdl.dictionaries import Dictionaries
from hsiclean.denoisers.cdl.patches import PATCH_PIXELS, normalize_vectors

ATOM_COUNT = 1024
SPARSITY_WEIGHT = 0.05
BATCH_SIZE = 1000
# The weight of the previous batches' statistics at each step. Their codes were computed with less converged atoms.
FORGETTING_FACTOR = 0.95
# An atom whose codes have a smaller sum of squares is unused, and is not updated.
MIN_ATOM_USAGE = 1e-6
# The lasso solver's parameters. Empirical.
ADMM_ITERATIONS = 25
ADMM_PENALTY = 2.0
ADMM_RELAXATION = 1.7
# The number of signals coded at once, so that their codes stay in the CPU cache.
LASSO_CHUNK_SIZE = 125


class DictionaryLearner:
    """Minimizes half the squared error plus SPARSITY_WEIGHT times the codes' L1 norm, with atoms of norm at most 1.

    The dictionaries are one matrix of atoms over [target; guide]: the common atoms, then the target's private atoms,
    which are zero over the guide, then the guide's private atoms, which are zero over the target.

    Parameters
    ----------
    pairs : (count, 2 * PATCH_PIXELS) array of centered target and guide patches, from images with a range of about 1.
    rng : draws the initial atoms and the batches.
    atom_count : number of atoms in each dictionary.
    """

    def __init__(self, pairs: np.ndarray, rng: np.random.Generator, atom_count: int = ATOM_COUNT) -> None:
        self.pairs = pairs.astype(np.float32)
        self.rng = rng
        block_mask = np.array([[1, 1], [1, 0], [0, 1]], np.float32)
        self.atom_mask = block_mask.repeat(atom_count, 0).repeat(PATCH_PIXELS, 1)
        # Patches of high contrast are better initial atoms than flat ones, which are mostly sensor noise.
        norms = np.linalg.norm(pairs, axis=1).astype(np.float64) + 1e-12
        initial_atoms = self.pairs[rng.choice(len(pairs), len(self.atom_mask), p=norms / norms.sum())]
        self.atoms = normalize_vectors(initial_atoms * self.atom_mask)
        # The sufficient statistics: running sums of codes.T @ codes and of codes.T @ pairs.
        self.code_gram = np.zeros((len(self.atoms), len(self.atoms)), np.float32)
        self.code_pair_products = np.zeros_like(self.atoms)

    @property
    def dictionaries(self) -> Dictionaries:
        common, private_target, private_guide = np.split(self.atoms.copy(), 3)
        target, guide = np.s_[:, :PATCH_PIXELS], np.s_[:, PATCH_PIXELS:]
        return Dictionaries(common[target], common[guide], private_target[target], private_guide[guide])

    def step(self) -> float:
        """Code a random batch and update every atom. Returns the batch's mean objective before the update."""
        batch = self.pairs[self.rng.permutation(len(self.pairs))[:BATCH_SIZE]]
        codes = sparse.csr_array(_solve_lasso(batch, self.atoms))
        objective = 0.5 * np.square(batch - codes @ self.atoms).sum() + SPARSITY_WEIGHT * abs(codes).sum()
        self.code_gram *= FORGETTING_FACTOR
        self.code_gram += (codes.T @ codes).toarray()
        self.code_pair_products = FORGETTING_FACTOR * self.code_pair_products + codes.T @ batch
        self._update_atoms()
        return float(objective) / len(batch)

    def _update_atoms(self) -> None:
        usage = self.code_gram.diagonal()
        for index in np.flatnonzero(usage > MIN_ATOM_USAGE):
            negative_gradient = self.code_pair_products[index] - self.code_gram[index] @ self.atoms
            atom = self.atoms[index] + self.atom_mask[index] * negative_gradient / usage[index]
            self.atoms[index] = atom / max(np.linalg.norm(atom), 1)


def _solve_lasso(signals: np.ndarray, atoms: np.ndarray) -> np.ndarray:
    """Return the (signals, atoms) codes by over-relaxed ADMM, whose linear system is only as large as a signal."""
    system_matrix = (atoms.T @ atoms).astype(np.float64) + ADMM_PENALTY * np.eye(atoms.shape[1])
    back_projection = (ADMM_RELAXATION * np.linalg.solve(system_matrix, atoms.T)).astype(np.float32)
    threshold = SPARSITY_WEIGHT / ADMM_PENALTY
    all_codes = np.zeros((len(signals), len(atoms)), np.float32)
    for start in range(0, len(signals), LASSO_CHUNK_SIZE):
        chunk = slice(start, start + LASSO_CHUNK_SIZE)
        codes = all_codes[chunk]
        dual = np.zeros_like(codes)
        for _ in range(ADMM_ITERATIONS):
            codes += (signals[chunk] - (codes - dual) @ atoms) @ back_projection
            codes += (1 - ADMM_RELAXATION) * dual
            np.clip(codes, -threshold, threshold, out=dual)
            codes -= dual  # soft thresholding
    return all_codes
