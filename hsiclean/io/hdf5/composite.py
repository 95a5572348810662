"""A cube that is stored in several variables, presented as one array."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from hsiclean.io.hdf5.container import Variable


class CompositeArray(ABC):
    """A three-dimensional array that reads and writes its `parts`. It serves as the `dataset` of a `Variable`."""

    overwrites_parts = True  # whether writing a region is independent of the values that the parts had there

    def __init__(self, parts: Sequence[Any], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.parts = parts  # variables, or their caches
        self.shape = shape
        self.dtype = dtype

    def replace_parts(self, parts: Sequence[Any]) -> Self:
        """Return the same array over other `parts`: caches of the variables, or the variables of a copy of the file."""
        result = copy.copy(self)
        result.parts = parts
        return result

    @abstractmethod
    def __getitem__(self, slices: tuple[slice, ...]) -> np.ndarray: ...

    @abstractmethod
    def __setitem__(self, slices: tuple[slice, ...], values: np.ndarray) -> None: ...


def list_stored_variables(variable: Variable) -> Sequence[Variable]:
    """Return the variables of the file that hold the values of `variable`."""
    return variable.dataset.parts if isinstance(variable.dataset, CompositeArray) else [variable]
