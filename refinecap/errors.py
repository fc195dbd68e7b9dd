"""The exception that commands report as a message, without a traceback."""


class UserError(Exception):
    """An error that the user can fix. The message names the file, the location and the fix."""
