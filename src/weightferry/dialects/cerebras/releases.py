"""The Model Zoo's releases. Each stands for its last patch."""

import re
from typing import NamedTuple


class Release(NamedTuple):
    """A release of the Model Zoo. Later ones compare as greater."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"cs-{self.major}.{self.minor}"

    @classmethod
    def parse(cls, text: object) -> "Release | None":
        """From `cs-2.3`, or from a version such as `2.3.1`."""
        found = re.match(r"(?:cs-)?(\d{1,3})\.(\d{1,3})", str(text))
        return cls(int(found[1]), int(found[2])) if found else None


RELEASES = (Release(1, 9), *(Release(2, minor) for minor in range(11)))
OLDEST, NEWEST = RELEASES[0], RELEASES[-1]
NAMES = (*map(str, RELEASES), "cs-current", "cs-auto")
