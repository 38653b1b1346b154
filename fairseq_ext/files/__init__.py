"""Private. Reading users' files as they are really saved, and writing ours atomically."""


class InputError(ValueError):
    """Something that the user can fix. Commands print it without a traceback."""
