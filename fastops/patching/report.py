"""What patch did."""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(repr=False)
class Report:
    """Modules go by their names in `named_modules`. Printing it groups those that fared alike."""

    replaced: dict[str, str] = field(default_factory=dict)  # the family of each
    left: dict[str, str] = field(default_factory=dict)  # the reason for each
    _classes: dict[str, str] = field(default_factory=dict)
    on_pytorch: dict[str, str] = field(default_factory=dict)  # what each computes between the layers that it calls
    float8: dict[str, str] = field(default_factory=dict)  # the recipe of each
    not_float8: dict[str, str] = field(default_factory=dict)  # why each of the others with a matrix is not

    def __repr__(self) -> str:
        whole = self.replaced.keys() - self.on_pytorch.keys()
        lines = [
            f"fastops.patch replaced {len(whole)} of {len({*self.replaced, *self.left, *self.on_pytorch})} modules"
        ]
        sections = {
            "Replaced": {name: family for name, family in self.replaced.items() if name in whole},
            "Left": self.left,
            "Own work stays on PyTorch": self.on_pytorch,
            "In FP8": self.float8,
            "Not in FP8": self.not_float8,
        }
        for title, outcomes in sections.items():
            if outcomes:
                lines += [f"{title}:", *self._rows(outcomes)]
        return "\n".join(lines)

    def _rows(self, outcomes: dict[str, str]) -> list[str]:
        groups = defaultdict(list)
        for name, outcome in outcomes.items():
            groups[self._classes[name], outcome].append(name or "the model")
        return [
            f"{len(names):5} {cls} ({names[0]}{', ...' * (len(names) > 1)}): {outcome}"
            for (cls, outcome), names in groups.items()
        ]


class PatchError(RuntimeError):
    """patch could not do all that was asked, and has changed nothing."""
