"""Reader and writer of ENVI cubes: a raw binary, a text header and, for a mask, GDAL's .msk sidecar."""

import gzip
import zlib
from contextlib import ExitStack
from dataclasses import replace
from io import FileIO
from pathlib import Path

import numpy as np

from hsiclean.core.atomic_write import Staging
from hsiclean.core.windows import Window
from hsiclean.errors import InputError, OutputError
from hsiclean.io.common import paths
from hsiclean.io.common.base import Reader, Writer
from hsiclean.io.common.deferred import fetch_file, get_file_size, open_input_file
from hsiclean.io.common.limits import check_disk_space
from hsiclean.io.common.raw import INTERLEAVES, RawCube, check_file_size, open_scratch_file, write_at
from hsiclean.io.envi.header import compose_header
from hsiclean.io.envi.header_text import encode_header, read_header
from hsiclean.io.envi.keys import interpret_header
from hsiclean.io.envi.layout import BinaryLayout
from hsiclean.io.metadata.fields import Metadata

_DECOMPRESSION_CHUNK_BYTES = 1 << 20
# Decompression stops at this multiple of the expected size. It is the largest that a wrong data type can cause:
# float64 samples under a header that declares bytes.
_MAX_SIZE_RATIO = 8


class EnviReader(Reader):
    """Reads the ENVI cube whose header or binary is at `path`."""

    def __init__(self, path: Path, resources: ExitStack) -> None:
        super().__init__(path, resources)
        if path.suffix.lower() == ".hdr":
            header_path = path
            binary_paths = paths.find_envi_binaries(header_path)
        else:
            header_path = paths.find_envi_headers(path)[0]
            binary_paths = [path]
        try:
            default_interleave = paths.get_interleave_from_suffix(binary_paths[0]) if binary_paths else None
            self.metadata, layout = interpret_header(read_header(header_path), default_interleave)
        except InputError as error:
            raise InputError(f"{header_path}: {error}") from None
        binary_path = _require_single_binary(header_path, binary_paths)
        files = [binary_path, header_path, *paths.find_envi_headers(binary_path), *paths.find_sidecars(binary_path)]
        self.files = tuple(dict.fromkeys(files))
        self._cube = self._open_cube(binary_path, layout)

        if _has_additional_metadata_in_aux_xml(binary_path, self.metadata):
            from hsiclean.io.gdal.reader import merge_aux_xml_metadata

            self.metadata = merge_aux_xml_metadata(binary_path, self.metadata)
        mask_path = paths.get_mask_path(binary_path)
        if mask_path.is_file():
            from hsiclean.io.gdal.geotiff import MaskFileReader

            self._mask_reader = MaskFileReader(mask_path, self.metadata.shape, resources)
            self.metadata = replace(self.metadata, has_mask=True)
            if self._mask_reader.is_per_band:
                self.metadata = replace(self.metadata, mask_kind="per band")

    def _open_cube(self, binary_path: Path, layout: BinaryLayout) -> RawCube:
        """Open the binary, and check its size against the header."""
        shape = self.metadata.shape
        stored_shape = tuple(shape[axis] for axis in layout.axes)
        data_bytes = self.metadata.nbytes + layout.padding.count_bytes(stored_shape)
        expected_size = layout.offset + data_bytes
        if layout.is_gzipped:
            file, size = self._decompress(binary_path, expected_size)
        else:
            file = self._resources.enter_context(open_input_file(binary_path))
            size = get_file_size(binary_path)
        if size < expected_size:
            raise InputError(
                f"{binary_path} has {size:,} bytes, but its header describes {expected_size:,}. "
                "Download or copy the file again, or correct the header's dimensions and data type."
            )
        if size > expected_size:
            size_ratio, remainder = divmod(size - layout.offset, data_bytes)
            if remainder == 0:
                raise InputError(
                    f"{binary_path} has {size:,} bytes, {size_ratio} times the {data_bytes:,} that its header "
                    "describes. Correct the header's data type or dimensions."
                )
            self.metadata = self.metadata.add_assumptions(
                f"The binary has {size:,} bytes and the header describes {expected_size:,}; the rest is ignored."
            )
        return RawCube(file, layout.offset, shape, layout.dtype, layout.axes, layout.padding)

    def _decompress(self, binary_path: Path, expected_size: int) -> tuple[FileIO, int]:
        """Decompress to a temporary file, because gzip has no random access. Return it and the decompressed size."""
        scratch_file = open_scratch_file(None, self._resources)
        size = 0
        try:
            with gzip.open(fetch_file(binary_path)) as stream:
                while size <= _MAX_SIZE_RATIO * expected_size:
                    chunk = stream.read(_DECOMPRESSION_CHUNK_BYTES)
                    if not chunk:
                        break
                    if size < expected_size:
                        write_at(scratch_file, size, np.frombuffer(chunk, np.uint8))
                    size += len(chunk)
        except (EOFError, zlib.error) as error:
            raise OSError(str(error)) from error
        return scratch_file, size

    def _read(self, window: Window) -> np.ndarray:
        return self._cube.read(window)

    def _read_mask(self, window: Window) -> np.ndarray:
        return self._mask_reader.read(window)


def _has_additional_metadata_in_aux_xml(binary_path: Path, metadata: Metadata) -> bool:
    """Search the .aux.xml sidecar as text. Most contain only statistics, which do not justify importing GDAL."""
    aux_xml_path = binary_path.with_name(binary_path.name + ".aux.xml")
    content = aux_xml_path.read_bytes() if aux_xml_path.is_file() else b""
    if b"<GCPList" in content:
        return True
    header_values_by_marker = {
        b'key="wavelength"': metadata.wavelengths,
        b"<Scale>": metadata.scales,
        b'domain="RPC"': metadata.rpcs,
        b'key="bbl"': metadata.good_bands,
    }
    return any(marker in content and value is None for marker, value in header_values_by_marker.items())


def _require_single_binary(header_path: Path, binary_paths: list[Path]) -> Path:
    if not binary_paths:
        raise InputError(
            f"{header_path} has no binary in its directory. Tried {header_path.stem} without a suffix, with "
            f"{', '.join(paths.BINARY_SUFFIXES)}, and with any other suffix. Move the binary to that directory."
        )
    if len(binary_paths) > 1:
        candidates = " or ".join(path.name for path in binary_paths)
        raise InputError(f"{header_path} could describe {candidates}. Specify the binary.")
    return binary_paths[0]


class EnviWriter(Writer):
    """Writes an ENVI cube, in the interleave that the suffix of `path` names, or else that of `metadata`, or BSQ."""

    def __init__(self, path: Path, metadata: Metadata, staging: Staging, resources: ExitStack) -> None:
        super().__init__(path, metadata, resources)
        binary_path, header_path = paths.get_envi_output_paths(path)
        self._interleave = paths.get_interleave_from_suffix(binary_path) or metadata.interleave or "bsq"
        self.is_pixel_interleaved = self._interleave == "bip"
        self._header_content = encode_header(compose_header(metadata, self._interleave))
        self._written_metadata = metadata

        output_paths = paths.get_output_paths(path, metadata)
        staged_paths = {output_path: staging.reserve(output_path) for output_path in output_paths}
        self._staged_header = staged_paths[header_path]
        self._staged_binary = staged_paths[binary_path]
        _check_header_conflicts(binary_path, header_path, staging)
        paths.schedule_stale_sidecar_removal(binary_path, output_paths, staging)
        check_disk_space(path, max(metadata.nbytes, len(self._header_content)))

        self._staged_header.write_bytes(self._header_content)
        file = resources.enter_context(FileIO(self._staged_binary, "r+"))
        self._cube = RawCube(file, 0, metadata.shape, metadata.dtype, INTERLEAVES[self._interleave])
        self._cube.allocate()
        if metadata.has_mask:
            from hsiclean.io.gdal.geotiff import MaskFileWriter

            self._mask_writer = MaskFileWriter(staged_paths[paths.get_mask_path(binary_path)], metadata, resources)

    def _write(self, window: Window, data: np.ndarray) -> None:
        self._cube.write(window, data)

    def _write_mask(self, window: Window, mask: np.ndarray) -> None:
        self._mask_writer.write(window, mask)

    def _finalize(self) -> None:
        if self.metadata is not self._written_metadata:
            self._header_content = encode_header(compose_header(self.metadata, self._interleave))
            self._staged_header.write_bytes(self._header_content)

    def _verify_complete(self) -> None:
        check_file_size(self._staged_binary, self._cube.end_offset)
        check_file_size(self._staged_header, len(self._header_content))
        if self.metadata.has_mask:
            self._mask_writer.verify_complete()


def _check_header_conflicts(binary_path: Path, header_path: Path, staging: Staging) -> None:
    """Raise OutputError if readers, which pair files by name, could pair the new header with another binary."""
    for existing_path in paths.find_default_envi_binaries(header_path):
        if not (binary_path.exists() and binary_path.samefile(existing_path)):
            raise OutputError(
                f"{header_path} belongs to {existing_path} by its name. Choose another name, or delete that file."
            )
    for input_path in staging.protected_paths:
        if not paths.can_be_envi_binary(input_path):
            continue
        input_headers = [input_path.resolve().with_name(name + ".hdr") for name in (input_path.name, input_path.stem)]
        if header_path.resolve() in input_headers:
            raise OutputError(
                f"{header_path} would be read as the header of the input {input_path}. Choose another name."
            )
