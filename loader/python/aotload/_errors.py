"""The exceptions. A file that cannot be read is Python's own OSError."""


class Error(RuntimeError):
    """A load or a call has failed. The text says why, and where it can, what to do."""

    __module__ = "aotload"


class InputError(Error, ValueError):
    """An argument is wrong: an option, an input or a weight."""

    __module__ = "aotload"


class OutOfMemoryError(Error, MemoryError):
    """The weights do not fit, or a call ran out of memory, after which the model still works."""

    __module__ = "aotload"
