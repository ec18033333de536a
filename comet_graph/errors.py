"""What comet-graph raises and warns with."""

import contextlib
from collections.abc import Iterator


def printable(text: object) -> str:
    """Spells out control characters, which a terminal would otherwise obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def printable_lines(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))


class CometError(Exception):
    """Base of every refusal. The message names the place and the fix."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class InternalError(CometError):
    """A bug in comet-graph. The exception that it raised is the cause."""


class CometWarning(UserWarning):
    """Something works, but probably not as the user intends."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


@contextlib.contextmanager
def faults_reported(place: str) -> Iterator[None]:
    """Bad input is refused with a CometError, so any other exception is our fault, and is reported as such."""
    try:
        yield
    except (CometError, Warning):  # the user may have turned warnings into errors
        raise
    except MemoryError as error:
        raise CometError(f"the memory ran out in {place}. Free some, or use a smaller model.") from error
    except Exception as error:
        raise InternalError(
            f"{place} failed ({root_cause(error)}). This is a bug in comet-graph. Please report it, with the model."
        ) from error


def root_cause(error: BaseException) -> str:
    """The type and the first line of the exception that a chain began with."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {first_line(error)}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(". ")
