"""Getting a pandas column's array without its Series, for which pandas has no public method.

Making a Series takes some 20 microseconds, which for one row is most of a prediction's time.
"""

from typing import Any


def column_array(frame: Any, position: int) -> Any:
    """Returns the NumPy or pandas array of a DataFrame's column. It must not be changed."""
    return frame._get_column_array(position)
