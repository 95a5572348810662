"""Selection of a reference among the variables of a MAT, netCDF or HDF5 file."""

from contextlib import ExitStack, suppress

from hsiclean.core.urls import Source
from hsiclean.errors import InputError
from hsiclean.io.calibration_names import ReferenceKind, classify_variable
from hsiclean.io.common.base import translate_read_errors
from hsiclean.io.common.paths import CONTAINER_SUFFIXES
from hsiclean.io.sources.resolve import resolve_source

MULTIPLE_VARIABLE_SUFFIXES = (".mat", *CONTAINER_SUFFIXES)


def list_reference_variables(source: Source) -> list[str]:
    """Return the paths of the variables whose shape a reference can have. Other formats have none.

    Nor has an unreadable file, whose fault `open_raster` reports.
    """
    suffix = source.suffix.lower()
    if suffix not in MULTIPLE_VARIABLE_SUFFIXES:
        return []
    with suppress(InputError), ExitStack() as resources, translate_read_errors(source):
        path = resolve_source(source, resources)
        if suffix == ".mat":
            from hsiclean.io.mat.files import open_mat

            arrays = open_mat(path, resources).arrays
            return [name for name, info in arrays.items() if sum(length > 1 for length in info.shape) in (2, 3)]
        from hsiclean.io.hdf5.container import open_container

        variables = open_container(path, resources).variables.values()
        return [variable.path for variable in variables if len(variable.shape) == 3]
    return []


def find_named_variable(variable_paths: list[str], kind: ReferenceKind) -> str | None:
    """Return the only variable whose name identifies a reference of one kind, or None."""
    matches = [path for path in variable_paths if classify_variable(path) == kind]
    return matches[0] if len(matches) == 1 else None


def select_reference_variable(source: Source, kind: ReferenceKind, scene_variable: str | None) -> str | None:
    """Return the variable that is named as a reference of `kind`, else `scene_variable` if the file has it, or None."""
    variable_paths = list_reference_variables(source)
    named_variable = find_named_variable(variable_paths, kind)
    if kind == "white_dark":
        named_variable = named_variable or find_named_variable(variable_paths, "dark")
    names = {name for path in variable_paths for name in (path, path.rpartition("/")[2])}
    return named_variable or (scene_variable if scene_variable in names else None)
