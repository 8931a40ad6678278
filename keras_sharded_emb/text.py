"""Users' text in messages and tables."""

import sys
from collections.abc import Sequence


def quoted(name: object) -> str:
    """On one line and with its accents, but with control characters escaped."""
    return '"' + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(name)) + '"'


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def show(text: str) -> None:
    """Prints, with escapes for what the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
