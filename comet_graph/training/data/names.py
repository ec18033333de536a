"""What the name of an array, a file or a folder says about its part of the data and its role."""

import re

from comet_graph.training.data.dataset import SAMPLES, TARGETS

TRAIN = "train"
HELD_OUT = ("val", "test")  # in order of preference
# In order of preference, too.
ALIASES = {
    SAMPLES: ("x", "images", "image", "inputs", "data", "features", "input", "imgs", "samples", "arr_0"),
    TARGETS: ("y", "labels", "label", "targets", "target", "masks", "mask", "arr_1"),
}

_SEPARATORS = " _./-"
_PARTS = r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?|eval)|(?P<test>test(?:ing)?|t10k))(?:[ _-]?set)?"
_ALIAS = "|".join(alias for aliases in ALIASES.values() for alias in aliases)
# A word of its own, or one that is run together with an alias, as in trainX and xtest.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        rf"(?P<before>|.*?[^a-z]){_PARTS}(?P<after>|[^a-z].*)",
        rf"(?P<before>(?:{_ALIAS})?){_PARTS}(?P<after>(?:{_ALIAS})?)",
    )
]


def divide(name: str) -> tuple[str | None, str]:
    """The part that a name mentions, if any, and the rest of it: `X_Test` gives ("test", "X")."""
    for pattern in _PATTERNS:
        if match := pattern.fullmatch(name):
            part = next(part for part in (TRAIN, *HELD_OUT) if match[part])
            return part, (match["before"].rstrip(_SEPARATORS) + match["after"]).strip(_SEPARATORS)
    return None, name


def part_of(name: str) -> str | None:
    return divide(name)[0]


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
