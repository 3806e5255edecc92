"""Errors that end a run before it has judged anything."""


class UsageError(Exception):
    """The command line or the profile is wrong. The message says how."""


class CannotRunError(Exception):
    """The ranks could not be started, or could not form a group."""
