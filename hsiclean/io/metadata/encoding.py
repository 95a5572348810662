"""Decoding of the text in ENVI headers and GDAL metadata."""


def decode_text(content: bytes) -> str:
    """Decode `content` as UTF-8 with an optional byte order mark. Each invalid sequence becomes U+FFFD."""
    return content.decode("utf-8-sig", "replace")
