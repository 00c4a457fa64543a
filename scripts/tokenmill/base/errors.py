"""Errors and notices that people read. A message names the place, the cause and the remedy."""

import errno
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import NoReturn

# A terminal obeys these characters. The last ones reverse the text that follows them.
CONTROL = re.compile("[\0-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


class TokenmillError(Exception):
    """The work failed, for a reason that the user can act on."""

    exit_status = 1
    may_pass = False  # Whether the same work may succeed if it is simply tried again.


class Interrupted(TokenmillError):
    """The work failed for a reason that has nothing to do with its inputs."""

    may_pass = True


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


class Problems(list[str]):
    """Gathers refusals, so that the user learns of them all in one go."""

    @contextmanager
    def about(self, place: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.extend(f"{place}: {line}" for line in str(error).split("\n"))
        except TokenmillError as error:  # Such as a host that fails, which the next step needs too.
            error.args = ("\n".join([*self, f"{place}: {error}"]),)
            raise

    def raise_any(self, kind: type[TokenmillError] = UsageError) -> None:
        if self:
            raise kind("\n".join(self))


@contextmanager
def blamed_on(path: str) -> Iterator[None]:
    """Record which file an InputError in the block is about, for code that must act on it."""
    try:
        yield
    except InputError as error:
        error.path = path
        raise


def printable(text: str, keep: str = "") -> str:
    """Escape control characters, but for those in `keep`. A file's name may hold any of them."""
    return CONTROL.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def say(line: str) -> None:
    # Documents and file names may hold any character, whatever the terminal can show.
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def notice(message: str) -> None:
    print(f"notice: {printable(message)}", file=sys.stderr)


def show_error(message: str) -> None:
    print("error:", printable(message, keep="\n"), file=sys.stderr)


def _fail(message: str, status: int) -> NoReturn:
    show_error(message)
    sys.exit(status)


def suggest(word: str, choices: Iterable[str]) -> str:
    known = sorted(choices)
    if nearest := get_close_matches(word, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Use one of: {name_some(known, 24)}."


def name_some(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def yaml_path(path: object) -> str:
    """A path as it can be pasted into a config. YAML would read 2023-06-01 as a date."""
    is_plain = re.fullmatch(r"[\w.-]*/[\w./-]+", str(path))
    return str(path) if is_plain else json.dumps(str(path), ensure_ascii=False)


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


def is_final(error: BaseException | None) -> bool:
    """Whether a retry would fail alike, to judge by this error and those that led to it."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES)
    if not isinstance(error, TokenmillError) or error.may_pass:
        return False
    cause = error.__context__
    # Readers raise all kinds of errors on a damaged file, but none with a system's error number.
    if isinstance(error, InputError | UsageError) and not getattr(cause, "errno", None):
        return not isinstance(cause, MemoryError)
    return cause is None or is_final(cause)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn the failures that a user can mend into one message and an exit status."""
    try:
        yield
    except TokenmillError as error:
        _fail(str(error), error.exit_status)
    except MemoryError:
        _fail("it ran out of memory. Give it more, or raise `ulimit -v`.", 1)
    except BrokenPipeError:
        sys.exit(1)
    except OSError as error:
        _fail(describe_os_error(error), 1)
