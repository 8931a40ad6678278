"""Users' text in messages."""


def quoted(name: object) -> str:
    """On one line and with its accents, but with control characters escaped."""
    return '"' + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(name)) + '"'
