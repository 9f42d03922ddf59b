"""One wording for every name that we do not know."""

import difflib
from collections.abc import Iterable


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a sentence about an unknown name: `; did you mean 'x'?`, or nothing if no name is close."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5)
    return f"; did you mean {by_lower[close[0]]!r}?" if close else ""


def choose(what: str, name: object, known: Iterable[str]) -> str:
    """Return `name` if it is one of `known`; otherwise raise a ValueError that gives the nearest and all of them."""
    choices = list(known)
    if isinstance(name, str) and name in choices:
        return name
    raise ValueError(f"unknown {what} {name!r}{did_you_mean(str(name), choices) or '.'} Valid: {', '.join(choices)}")
