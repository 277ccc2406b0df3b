"""The exporter's errors and warnings."""

import sys


class ExportError(Exception):
    """A problem that the user can fix. It is shown without a traceback."""


class UnsupportedError(Exception):
    """Something that a model does and a package cannot, as a clause: "it has ..."."""


def unsupported(family: str, cause: object) -> ExportError:
    return ExportError(f"the architecture {family!r} is not supported: {cause}")


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def summary(error: BaseException) -> str:
    """The start of a library's message, which can go on for pages."""
    lines = [line.strip() for line in str(error).strip().partition("\n\n")[0].splitlines()]
    return " ".join(lines[:2])[:300] or type(error).__name__
