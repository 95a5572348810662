"""A read-only Zarr store over a `Transport`, so that it has the credentials, retries and messages of other URLs."""

import asyncio
import posixpath
from collections.abc import AsyncIterator, Iterable
from typing import Any

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from hsiclean.core.urls import HTTP_SCHEMES, Url
from hsiclean.io.sources.transport import NotFoundError, Transport, UnavailableError, run_request

_METADATA_NAMES = ("zarr.json", ".zgroup", ".zarray", ".zattrs", ".zmetadata")


class RemoteZarrStore(Store):
    """The store at `url`."""

    supports_writes = False
    supports_deletes = False

    def __init__(self, url: Url, transport: Transport) -> None:
        super().__init__(read_only=True)
        self._url = url
        self._transport = transport
        self._sizes: dict[Url, int | None] = {}  # of the shards

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteZarrStore) and other._url == self._url

    def __str__(self) -> str:
        return str(self._url)

    @property
    def supports_listing(self) -> bool:
        return self._url.scheme not in HTTP_SCHEMES

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        # An absent chunk is read as the fill value, so only "not found" may count as absent, and not "forbidden".
        absent_error = UnavailableError if key.rpartition("/")[2] in _METADATA_NAMES else NotFoundError
        try:
            content = await asyncio.to_thread(run_request, lambda url: self._read(url, byte_range), self._url / key)
        except absent_error:
            return None
        return prototype.buffer.from_bytes(content)

    def _read(self, url: Url, request: ByteRequest | None) -> bytes:
        if request is None:
            return self._transport.read(url)
        if isinstance(request, RangeByteRequest):
            byte_slice = slice(request.start, request.end)
        else:
            byte_slice = slice(request.offset if isinstance(request, OffsetByteRequest) else -request.suffix, None)
        size = self._get_size(url)
        if size is None:
            return self._transport.read(url)[byte_slice]
        return self._transport.read(url, range(size)[byte_slice])

    def _get_size(self, url: Url) -> int | None:
        if url not in self._sizes:
            self._sizes[url] = self._transport.get_info(url).size
        return self._sizes[url]

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> Any:
        return await asyncio.gather(*(self.get(key, prototype, byte_range) for key, byte_range in key_ranges))

    async def exists(self, key: str) -> bool:
        try:
            await asyncio.to_thread(run_request, self._get_size, self._url / key)
        except NotFoundError:
            return False
        return True

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for name in await asyncio.to_thread(run_request, self._transport.list_files, self._url / prefix):
            yield posixpath.join(prefix, name)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await asyncio.to_thread(run_request, self._transport.list_names, self._url / prefix):
            yield name
