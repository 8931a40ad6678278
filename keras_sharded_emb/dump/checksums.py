"""CRC-32 for the rows' files. Both sources give the same values, and ISA-L is far quicker."""

__all__ = ["crc32"]

try:
    from isal.isal_zlib import crc32
except ImportError:
    from zlib import crc32  # type: ignore[assignment]
