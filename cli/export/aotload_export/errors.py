"""The exporter's one error type."""


class ExportError(Exception):
    """A problem that the user can fix. It is shown without a traceback."""
