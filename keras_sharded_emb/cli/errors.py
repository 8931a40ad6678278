"""The error that a command reports without a traceback."""


class CommandError(Exception):
    """A problem that the user can mend. Its message names the cause and the cure."""
