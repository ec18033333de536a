"""What comet-graph raises and warns with."""


def printable(text: object) -> str:
    """Spells out control characters, which a terminal would otherwise obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def printable_lines(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))


class CometError(Exception):
    """Base of every refusal. The message names the place and the fix."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class CometWarning(UserWarning):
    """Something works, but probably not as the user intends."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())
