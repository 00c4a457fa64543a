"""Find and replace flags in a trainer's command line, as argparse would read them."""

from collections.abc import Container, Iterator, Mapping, Sequence

MANY = -1  # The value count of a flag that takes every word up to the next flag.


def scan(
    words: Sequence[str], value_counts: Mapping[str, int]
) -> Iterator[tuple[str | None, list[str], list[str]]]:
    """Yield (flag, values, the words as typed). The flag is None for a word that is not known."""
    at = 0
    while at < len(words):
        name, equals, value = words[at].partition("=")
        end = at + 1
        if name not in value_counts:
            yield None, [], [words[at]]
        elif equals:
            yield name, [value], [words[at]]
        else:
            while end < len(words) and not words[end].startswith("--"):
                if end - at - 1 == value_counts[name]:
                    break
                end += 1
            yield name, list(words[at + 1 : end]), list(words[at:end])
        at = end


def replace_flags(
    command: Sequence[str], value_counts: Mapping[str, int], old: Container[str], new: list[str]
) -> list[str]:
    """`command` without the flags in `old`. `new` goes where the first was, or else at the end."""
    result: list[str] = []
    for name, _, typed in scan(command, value_counts):
        if name in old:
            result += new
            new = []
        else:
            result += typed
    return result + new
