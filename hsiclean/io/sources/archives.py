"""The mirror of a zip, tar or gzip file. Members of a zip or an uncompressed tar are extracted on first use."""

import bz2
import gzip
import lzma
import os
import posixpath
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from hsiclean.core.urls import Source, Url
from hsiclean.errors import InputError
from hsiclean.io.common.deferred import DeferredFile, SparseFile, fetch_file, get_file_size, open_input_file
from hsiclean.io.common.paths import remove_archive_suffix
from hsiclean.io.sources.mirror import (
    Mirror,
    check_file_count,
    check_scratch_space,
    get_source,
    is_small_text_file,
    translate_scratch_errors,
)

# The documented limits (docs/remote-and-archives.md). They apply to an archive together with those nested in it.
MAX_UNPACKED_BYTES = 1 << 40
# Deflate shrinks a run of zeros 1,000 times, and measured data about 2 times. The ratio is not limited up to the
# size of a large satellite scene, which may be almost all no-data.
MAX_COMPRESSION_RATIO = 200
MAX_BYTES_AT_ANY_RATIO = 4 << 30
MAX_NESTING_DEPTH = 4

_COPY_BUFFER_BYTES = 1 << 20
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
# The size of a read for each supported method. For bzip2 and LZMA, `zipfile` decodes that many compressed bytes at
# once, and they can expand 1,500,000 and 7,000 times.
_ZIP_READ_BYTES = {
    zipfile.ZIP_STORED: _COPY_BUFFER_BYTES,
    zipfile.ZIP_DEFLATED: _COPY_BUFFER_BYTES,
    zipfile.ZIP_BZIP2: 128,
    zipfile.ZIP_LZMA: 4096,
}
_ZIP_ENCRYPTED_FLAG = 0x1
_DECODING_ERRORS = (OSError, EOFError, ValueError, NotImplementedError, RecursionError, zlib.error, lzma.LZMAError)


@dataclass
class _UnpackBudget:
    """Counts the files and bytes that the outermost archive, `source`, declares."""

    source: Source
    max_bytes: int
    byte_count: int = 0
    file_count: int = 0

    def add(self, byte_count: int, file_count: int = 1) -> None:
        self.byte_count += byte_count
        self.file_count += file_count
        check_file_count(self.source, self.file_count)
        if self.byte_count > self.max_bytes:
            raise InputError(
                f"{self.source} unpacks to more than its limit of {self.max_bytes:,} bytes. The limit is "
                f"{MAX_COMPRESSION_RATIO} times an archive's size, at least {MAX_BYTES_AT_ANY_RATIO >> 30} GiB and at "
                f"most {MAX_UNPACKED_BYTES >> 40} TiB. If you trust the archive, extract it first."
            )


@dataclass
class _Member(DeferredFile):
    size: int
    extract: Callable[[Path], None]

    def fetch(self, path: Path) -> None:
        self.extract(path)


class _TarStream:
    """The uncompressed content of a tar file, with the two checks that `tarfile` lacks."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable
        # `tarfile` also stops, without an error, at a header that is missing or corrupt.
        self.has_read_end_marker = False

    def read(self, byte_count: int) -> bytes:
        if byte_count > _COPY_BUFFER_BYTES:  # `tarfile` loads an extended header of any size
            raise OSError(f"a member's header has {byte_count:,} bytes")
        content = self._file.read(byte_count)
        self.has_read_end_marker = content == bytes(tarfile.BLOCKSIZE)
        return content


class ArchiveMirror(Mirror):
    """The mirror of the archive `path`, which may itself be in a mirror."""

    def __init__(self, path: Path, resources: ExitStack) -> None:
        super().__init__(get_source(path), remove_archive_suffix(path.name), resources)
        outer = ArchiveMirror.find(path)
        self.archive_file = outer.archive_file if outer else path
        self._depth: int = outer._depth + 1 if outer else 1
        if self._depth > MAX_NESTING_DEPTH:
            raise InputError(f"{self.source} exceeds the limit of {MAX_NESTING_DEPTH} nested archives. Extract it.")
        with self._translate_errors():
            max_bytes = max(MAX_COMPRESSION_RATIO * get_file_size(path), MAX_BYTES_AT_ANY_RATIO)
            budget = _UnpackBudget(self.source, min(max_bytes, MAX_UNPACKED_BYTES))
            self._budget: _UnpackBudget = outer._budget if outer else budget
            self._file = resources.enter_context(open_input_file(path))
            self._add_members()

    def get_source(self, path: Path) -> Source:
        if isinstance(self.source, Url) and path != self.root:
            member = posixpath.join(self.source.member, path.relative_to(self.root).as_posix())
            return replace(self.source, member=member)
        return super().get_source(path)

    def _add_members(self) -> None:
        """List the archive. Its format is detected from its content, because downloads are often misnamed."""
        first_block = self._file.read(tarfile.BLOCKSIZE)
        self._file.seek(0)
        signature = next(filter(first_block.startswith, _DECOMPRESSORS), None)
        if _is_tar_header(first_block):
            self._add_tar_members(self._file)
        elif signature:
            self.is_sequential = True
            self._prefetch(0, os.fstat(self._file.fileno()).st_size)
            self._add_compressed_members(_DECOMPRESSORS[signature](self._file))
        elif first_block.startswith(b"PK"):
            self._add_zip_members()
        else:
            raise InputError(
                f"{self.source} is neither a zip nor a tar archive. If it is a login page or a partial download, "
                "download it again."
            )

    def _add_compressed_members(self, stream: IO[bytes]) -> None:
        is_tar = _is_tar_header(stream.read(tarfile.BLOCKSIZE))
        stream.seek(0)
        if is_tar:
            self._add_tar_members(stream)
            for _ in self._iter_buffers(stream):  # the checksum follows the padding
                pass
        else:
            with (self.root / self.root.name).open("wb") as file:
                file.writelines(self._iter_buffers(stream))

    def _iter_buffers(self, stream: IO[bytes]) -> Iterator[bytes]:
        """Yield the rest of a stream that declares no size, within the limit."""
        while buffer := stream.read(_COPY_BUFFER_BYTES):
            self._budget.add(len(buffer), file_count=0)
            yield buffer

    def _add_zip_members(self) -> None:
        archive = zipfile.ZipFile(self._file)
        members = archive.infolist()
        self._budget.add(sum(member.file_size for member in members), len(members))

        def open_member(member: zipfile.ZipInfo) -> IO[bytes]:
            if member.flag_bits & _ZIP_ENCRYPTED_FLAG:
                raise InputError(f"{self.source} is encrypted. Extract it first.")
            if member.compress_type not in _ZIP_READ_BYTES:
                method = zipfile.compressor_names.get(member.compress_type, member.compress_type)  # type: ignore[attr-defined]
                raise InputError(f"{self.source} uses the unsupported compression method {method}. Extract it first.")
            self._prefetch(member.header_offset, member.compress_size)
            member_file = archive.open(member)
            member_file.MIN_READ_SIZE = 1  # type: ignore[attr-defined]
            return member_file

        for member in members:
            if not member.filename.endswith(("/", "\\")) and (path := self.resolve_name(member.filename)):
                read_bytes = _ZIP_READ_BYTES.get(member.compress_type, _COPY_BUFFER_BYTES)
                self._add_member(path, member.file_size, partial(open_member, member), read_bytes)

    def _add_tar_members(self, file: IO[bytes]) -> None:
        stream: Any = _TarStream(file)
        archive = tarfile.TarFile(fileobj=stream)
        sizes: dict[Path, int] = {}
        links: dict[Path, str] = {}

        def open_member(member: tarfile.TarInfo) -> Any:
            if not self.is_sequential:
                self._prefetch(member.offset_data, member.size)
            return archive.extractfile(member)

        while member := archive.next():
            if member.size < 0:
                raise OSError(f"{member.name} has the size {member.size}")
            self._budget.add(member.size)
            path = self.resolve_name(member.name)
            if path and member.isfile():
                self._add_member(path, member.size, partial(open_member, member))
                sizes[path] = member.size
            elif path and member.islnk():
                links[path] = member.linkname
            elif path and member.issym() and not member.linkname.startswith("/"):
                links[path] = posixpath.join(posixpath.dirname(member.name), member.linkname)
        if not stream.has_read_end_marker:
            raise OSError("it is truncated or has a corrupt header")
        self._add_links(links, sizes)

    def _add_links(self, links: dict[Path, str], sizes: dict[Path, int]) -> None:
        """Add a copy for each link to a regular member. No link is created, so none can lead outside the mirror."""

        def open_target(target: Path) -> IO[bytes]:
            return fetch_file(target).open("rb")

        for path, target_name in links.items():
            target = self.root / posixpath.normpath(target_name).lstrip("/")
            if target in sizes and path not in sizes:
                self._budget.add(sizes[target], file_count=0)
                self._add_member(path, sizes[target], partial(open_target, target))

    def _add_member(
        self, path: Path, size: int, open_member: Callable[[], IO[bytes]], read_bytes: int = _COPY_BUFFER_BYTES
    ) -> None:
        def extract_member(path: Path) -> None:
            with self._translate_errors():
                check_scratch_space(self.get_source(path), size)
                with open_member() as member_file, path.open("wb") as file:
                    shutil.copyfileobj(member_file, file, read_bytes)

        self.add_placeholder(path, _Member(size, extract_member))
        if self.is_sequential or is_small_text_file(path, size):
            fetch_file(path)

    def _prefetch(self, offset: int, byte_count: int) -> None:
        if isinstance(self._file, SparseFile):
            self._file.fetch_ranges(np.array([offset]), byte_count)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with translate_scratch_errors(self.source):
                yield
        except PermissionError:
            raise InputError(f"cannot read {self.source}: permission denied. Ask its owner for read access.") from None
        except (*_DECODING_ERRORS, zipfile.BadZipFile, tarfile.TarError) as error:
            reason = getattr(error, "strerror", None) or str(error) or "it is truncated"
            if reason == "File is not a zip file":
                reason = "its table of contents is missing"
            raise InputError(
                f"cannot unpack {self.source}: {reason}. If it is damaged or incomplete, download it again."
            ) from None


def _is_tar_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True
