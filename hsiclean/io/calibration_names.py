"""The names that cameras and their users give to dark and white references, and to the directories that hold them."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal

# The spellings are those of the corresponding parameters of `denoise_file`.
ReferenceKind = Literal["dark", "white", "white_dark"]

_SEPARATOR = r"[ _.-]"
# Matches Specim's DARKREF_name and WHITEREF_name, Headwall's darkReference, and names such as dark_current or white_2.
_REFERENCE_PATTERN = re.compile(
    rf"(white{_SEPARATOR}?dark|dark|white){_SEPARATOR}?(ref(erence)?|current|frame|cal(ib(ration)?)?)s?(?-i:(?![a-z]))"
    rf"|(flat{_SEPARATOR}?field|response{_SEPARATOR}?(cube|ref(erence)?))s?$"
    rf"|^(white{_SEPARATOR}?dark|dark|white)({_SEPARATOR}|\d|(?<=\d)[mu]s)*$",
    re.IGNORECASE,
)
# Matches a name such as leaf_dark, which can be a reference for "leaf", or a scene.
_SUFFIXED_PATTERN = re.compile(rf"(?P<capture>.+){_SEPARATOR}(?P<label>dark|white)", re.IGNORECASE)
# Headwall's software gives every capture a directory with the user's label, and numbers the cubes in it.
_UNNAMED_CUBE_PATTERN = re.compile(r"(raw|data)(_\d+)?", re.IGNORECASE)
_REFERENCE_LABEL_PATTERN = re.compile(r"(?<![a-z])(dark|white)(ref(erence)?)?s?(?![a-z])", re.IGNORECASE)
_CALIBRATION_DIRECTORY_PATTERN = re.compile(
    r"(?<![a-z])((dark|white|flat)(ref(erence)?)?|ref(erence)?|cal(ib(ration)?)?)s?(?![a-z])", re.IGNORECASE
)
# Specim's software writes a capture to SCAN/capture, and derived files to that directory or to these next to it.
SPECIM_CAPTURE_DIRECTORY = "capture"
_SPECIM_DERIVED_DIRECTORIES = ("results", "metadata", "calibrations")
_SPECIM_REFLECTANCE_PREFIX = "REFLECTANCE_"


def classify_reference(directory: Path, name: str, cube_names: Collection[str]) -> ReferenceKind | None:
    """Return the kind of reference that a cube's name identifies, or None for a scene.

    Parameters
    ----------
    directory : the cube's directory.
    name : the cube's name, without suffixes.
    cube_names : the names of all cubes in that directory.
    """
    directory = directory.absolute()
    suffixed_match = _SUFFIXED_PATTERN.fullmatch(name)
    if match := _REFERENCE_PATTERN.search(name):
        return _parse_kind(match[0])
    if suffixed_match and suffixed_match["capture"] in cube_names:
        return _parse_kind(suffixed_match["label"])
    if _UNNAMED_CUBE_PATTERN.fullmatch(name) and (match := _REFERENCE_LABEL_PATTERN.search(directory.name)):
        return _parse_kind(match[0])
    match = _REFERENCE_PATTERN.search(directory.name)
    # Several cubes in a directory that is named "dark" or "white" can be a class of samples.
    is_unambiguous = len(cube_names) == 1 or is_calibration_directory(directory.parent)
    return _parse_kind(match[0]) if match and is_unambiguous else None


def is_reference_name(directory: Path, name: str, cube_names: Collection[str] = ()) -> bool:
    """Return whether `classify_reference` identifies a reference."""
    return classify_reference(directory, name, cube_names) is not None


def guess_reference_kind(directory: Path, name: str) -> ReferenceKind | None:
    """Extend `classify_reference` to names that a scene can have too, and to every cube in a "dark" directory."""
    suffixed_match = _SUFFIXED_PATTERN.fullmatch(name)
    return classify_reference(directory, name, [suffixed_match["capture"] if suffixed_match else name])


def get_capture_name(reference_name: str) -> str:
    """Return the part of a reference's name that can name its capture: "leaf" for DARKREF_leaf and for leaf_dark."""
    if match := _REFERENCE_PATTERN.search(reference_name):
        return (reference_name[: match.start()] + reference_name[match.end() :]).strip(" _.-")
    suffixed_match = _SUFFIXED_PATTERN.fullmatch(reference_name)
    return suffixed_match["capture"] if suffixed_match else ""


def classify_variable(variable_path: str) -> ReferenceKind | None:
    """Return the kind of reference that a variable such as "darkRef", "scan.white" or "dark/data" is, or None."""
    matches = [_REFERENCE_PATTERN.search(name) for name in re.split(r"[/.]", variable_path)]
    return next((_parse_kind(match[0]) for match in reversed(matches) if match), None)


def is_unnamed_cube(name: str) -> bool:
    """Return whether `name` is that of one of the numbered cubes into which Headwall's software splits a capture."""
    return bool(_UNNAMED_CUBE_PATTERN.fullmatch(name))


def is_calibration_directory(directory: Path) -> bool:
    """Return whether the name of `directory` has a word such as "calibration", "references" or "dark"."""
    return bool(_CALIBRATION_DIRECTORY_PATTERN.search(directory.name))


def is_specim_byproduct(directory: Path, name: str, names_by_directory: dict[Path, set[str]]) -> bool:
    """Return whether Specim's software derived a cube from a capture that is among `names_by_directory`."""
    if directory.name in _SPECIM_DERIVED_DIRECTORIES:
        capture_names = names_by_directory.get(directory.parent / SPECIM_CAPTURE_DIRECTORY, set())
        if directory.name != "results":
            return bool(capture_names)
    else:
        capture_names = names_by_directory[directory]
    return (
        name.startswith(_SPECIM_REFLECTANCE_PREFIX) and name.removeprefix(_SPECIM_REFLECTANCE_PREFIX) in capture_names
    )


def _parse_kind(label: str) -> ReferenceKind:
    label = label.lower()
    if "dark" not in label:
        return "white"
    return "white_dark" if "white" in label else "dark"
