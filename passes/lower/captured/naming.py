"""Names values after their submodule, so that an edge keeps its name when the module is captured again."""

import re
from collections import Counter

from torch import fx

_ROOT = re.compile(r"^L\['[^']*'\]")
_ITEM = re.compile(r"(?:\._modules)?\[['\"]?([^\]'\"]*)['\"]?\]")
_GETATTR = re.compile(r"getattr\(([^(),]*), '([^']*)'\)")


class Names:
    def __init__(self, scope: str) -> None:
        self.scope = scope
        self.counts: Counter[str] = Counter()
        self.taken: set[str] = set()

    def of(self, node: fx.Node, label: str) -> str:
        path = ".".join(filter(None, (self.scope, _submodule(node))))
        return self.unique(f"{path}/{label}" if path else label)

    def unique(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            self.counts[stem] += 1
            name = f"{stem}_{self.counts[stem]}"
        self.taken.add(name)
        return name


def _submodule(node: fx.Node) -> str:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    path = next((path for path in reversed(paths) if "L[" in path), "")  # a module that is a global has no path
    while (simpler := _GETATTR.sub(r"\1.\2", path)) != path:
        path = simpler
    return _ITEM.sub(r".\1", _ROOT.sub("", path)).replace("._modules.", ".").replace(".__dict__", "").strip(".")
