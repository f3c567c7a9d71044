"""The checksum of a store folder's files."""

from zlib import crc32

__all__ = ["crc32"]
