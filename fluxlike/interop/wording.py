"""Wording that the errors about foreign weights share."""

import itertools
from collections.abc import Collection


def listed(items: Collection[str], most: int = 12) -> str:
    """The first few items, for a message."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(itertools.islice(items, most)) + more
