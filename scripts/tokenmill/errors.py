"""Errors and notices that people read. A message names the place, the cause and the remedy."""

import errno
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class TokenmillError(Exception):
    """The work failed, for a reason that the user can act on."""

    exit_status = 1


class UsageError(TokenmillError):
    """The command line or the config is wrong."""

    exit_status = 2


class InputError(TokenmillError):
    """A corpus file cannot be read as it stands."""

    path: str | None = None


def require(holds: object, message: str) -> None:
    if not holds:
        raise UsageError(message)


@contextmanager
def about(place: str) -> Iterator[None]:
    """Start the message of any error in the block with `place`, such as a key of the config."""
    try:
        yield
    except TokenmillError as error:
        error.args = (f"{place}: {error}",)
        raise


@contextmanager
def blamed_on(path: str) -> Iterator[None]:
    """Record which file an InputError in the block is about, for code that must act on it."""
    try:
        yield
    except InputError as error:
        error.path = path
        raise


def notice(message: str) -> None:
    print(f"notice: {message}", file=sys.stderr)


def suggest(word: str, choices: Iterable[str]) -> str:
    known = sorted(choices)
    if nearest := get_close_matches(word, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Use one of: {name_some(known, 24)}."


def name_some(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def describe_os_error(error: OSError) -> str:
    remedies = {
        errno.ENOSPC: "Free some space, then run the same command again.",
        errno.EDQUOT: "Free some of your quota, then run the same command again.",
        errno.ENOMEM: "Give it more memory, or raise `ulimit -v`.",
        errno.EMFILE: "Raise `ulimit -n`.",
        errno.EACCES: "Check its owner and permissions.",
    }
    place = f"{error.filename}: " if error.filename else ""
    remedy = remedies.get(error.errno or 0, "Check the path, then run the same command again.")
    return f"{place}{error.strerror or error}. {remedy}"


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn the failures that a user can mend into one message and an exit status."""
    try:
        yield
    except TokenmillError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except BrokenPipeError:
        sys.exit(1)
    except OSError as error:
        print(f"error: {describe_os_error(error)}", file=sys.stderr)
        sys.exit(1)
