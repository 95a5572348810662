"""The four coupled dictionaries, and their file format."""

import io
import zipfile
import zlib
from typing import NamedTuple

import numpy as np

from hsiclean.denoisers.cards import Card, check_format_version
from hsiclean.denoisers.cdl.patches import PATCH_PIXELS
from hsiclean.errors import ModelError

FORMAT_VERSION = 1
WEIGHTS_FORMAT = "npz"


class Dictionaries(NamedTuple):
    """Each is a (atoms, PATCH_PIXELS) float32 array. The field names are the keys of the stored file.

    Corresponding atoms of the two common dictionaries share a coefficient.
    """

    common_target: np.ndarray
    common_guide: np.ndarray
    private_target: np.ndarray
    private_guide: np.ndarray


def serialize_dictionaries(dictionaries: Dictionaries) -> bytes:
    """Return the content of the .npz file for `dictionaries`."""
    buffer = io.BytesIO()
    np.savez(buffer, format_version=FORMAT_VERSION, **dictionaries._asdict())
    return buffer.getvalue()


def load_dictionaries(card: Card) -> Dictionaries:
    """Load and validate the dictionaries of `card`."""
    if card.method != "cdl":
        raise ModelError(f"model {card.path} is a {card.method} model, not a set of coupled dictionaries.")
    path = card.verify_weights(WEIGHTS_FORMAT)
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            check_format_version(path, int(archive["format_version"]), FORMAT_VERSION)
            dictionaries = Dictionaries(*(archive[name].astype(np.float32) for name in Dictionaries._fields))
        expected_shape = (max(len(dictionaries.common_target), 1), PATCH_PIXELS)
        if not all(atoms.shape == expected_shape and np.isfinite(atoms).all() for atoms in dictionaries):
            raise ValueError(f"each must be a finite array of shape {expected_shape}")
    except (OSError, EOFError, ValueError, TypeError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise ModelError(f"{path} contains no valid coupled dictionaries ({error}). Copy or train it again.") from error
    return dictionaries
