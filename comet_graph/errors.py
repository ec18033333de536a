"""What comet-graph raises and warns with."""


class CometError(Exception):
    """Base of every refusal. The message names the place and the fix."""


class CometWarning(UserWarning):
    """Something works, but probably not as the user intends."""
