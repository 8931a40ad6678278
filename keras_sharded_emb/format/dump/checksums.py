"""CRC-32 for the rows' files. Both sources give the same values, and ISA-L is far quicker."""

from pathlib import Path

try:
    from isal.isal_zlib import crc32
except ImportError:
    from zlib import crc32  # type: ignore[assignment]

__all__ = ["combine", "crc32", "crc32_of_file"]

# A CRC-32 is a polynomial over GF(2) modulo this one. The highest bit is the coefficient of x**0.
_POLYNOMIAL = 0xEDB88320
_X_TO_THE_8 = 1 << 23


def crc32_of_file(path: Path) -> int:
    """Returns the CRC-32 of a whole file."""
    value = 0
    with open(path, "rb") as file:
        while data := file.read(4 << 20):
            value = crc32(data, value)
    return value


def combine(first: int, second: int, second_bytes: int) -> int:
    """Returns the CRC-32 of two runs of bytes end to end, given each one's."""
    # Each byte that follows multiplies the first run's polynomial by x**8.
    power = _X_TO_THE_8
    while second_bytes:
        if second_bytes & 1:
            first = _multiply(first, power)
        power = _multiply(power, power)
        second_bytes >>= 1
    return first ^ second


def _multiply(left: int, right: int) -> int:
    """Returns the product of two polynomials, modulo CRC-32's."""
    product = 0
    for bit in reversed(range(32)):
        if left >> bit & 1:
            product ^= right
        right = (right >> 1) ^ (_POLYNOMIAL if right & 1 else 0)
    return product
