"""Two-stage sparse coding: target and guide jointly on the common atoms, then the target on its private atoms."""

from typing import NamedTuple

import numpy as np

from hsiclean.denoisers.cdl.dictionaries import Dictionaries
from hsiclean.denoisers.cdl.patches import PATCH_PIXELS, normalize_vectors
from hsiclean.denoisers.cdl.pursuit import compute_energy, solve_somp

# The weight of the guide relative to the target in the joint code. The guide is noise-free. Empirical.
GUIDE_WEIGHT = 6.0


class StoppingRule(NamedTuple):
    """The limits at which a stage of pursuit stops."""

    max_atoms: int
    tolerance: float  # the RMS residual, in noise standard deviations


# For the common and the private stage. Empirical. A group needs more atoms, because its members share the support, and
# allows a tighter tolerance, because its noise energy has a smaller relative variance.
PATCH_STOPPING_RULES = StoppingRule(12, 1.15), StoppingRule(4, 1.2)
GROUP_STOPPING_RULES = StoppingRule(24, 1.1), StoppingRule(12, 1.1)


def concatenate_pairs(targets: np.ndarray, guides: np.ndarray) -> np.ndarray:
    """Return the (..., 2 * PATCH_PIXELS) joint vectors of the float32 `targets` and `guides` (..., PATCH_PIXELS)."""
    return np.concatenate([targets, GUIDE_WEIGHT * guides], -1)


class TwoStageCoder:
    """Separates noise from patch pairs, which are coded singly or, if `is_grouped`, in groups."""

    def __init__(self, dictionaries: Dictionaries, is_grouped: bool) -> None:
        self.common_rule, self.private_rule = GROUP_STOPPING_RULES if is_grouped else PATCH_STOPPING_RULES
        self.common_atoms = normalize_vectors(concatenate_pairs(dictionaries.common_target, dictionaries.common_guide))
        self.private_atoms = normalize_vectors(dictionaries.private_target)

    def estimate_noise(self, pairs: np.ndarray, noise_energy: np.ndarray) -> np.ndarray:
        """Return the noise in the target patches.

        Parameters
        ----------
        pairs : (groups, members, 2 * PATCH_PIXELS) float32 array, from `concatenate_pairs`.
        noise_energy : (groups,) expected sum of squares of the noise in each group, in the squared units of `pairs`.

        Returns
        -------
        (groups, members, PATCH_PIXELS) float32 array, in the units of `pairs`.
        """
        common_bounds = self.common_rule.tolerance**2 * noise_energy
        common_code = solve_somp(pairs, self.common_atoms, common_bounds, self.common_rule.max_atoms)
        residual = pairs[:, :, :PATCH_PIXELS] - common_code.decode(self.common_atoms[:, :PATCH_PIXELS])
        private_bounds = self.private_rule.tolerance**2 * noise_energy
        private_code = solve_somp(residual, self.private_atoms, private_bounds, self.private_rule.max_atoms)
        residual -= private_code.decode(self.private_atoms)
        # Where the pursuit stopped at max_atoms, the energy above the bound is signal, which must not be removed.
        noise_fraction = np.minimum(private_bounds / np.maximum(compute_energy(residual), 1e-12), 1)
        return residual * noise_fraction[:, None, None]
