"""Replace e-mail addresses and public IP addresses with ones that are reserved for examples.

Each pattern starts at a literal character, for which `re` searches quickly, and every repeat in it
is bounded. What precedes a match is then looked at in a short slice. So any text takes linear time.
"""

import re
from collections.abc import Callable
from ipaddress import ip_address

DOMAIN = re.compile(r"@((?:[A-Za-z0-9-]{1,63}+\.){1,8}([A-Za-z]{2,24}+))(?![A-Za-z0-9_])")
MAILBOX_BACKWARDS = re.compile(r"[A-Za-z0-9À-ÖØ-öø-ɏ._%+-]{1,64}(?<![.%+-])")
VERSION = re.compile(r"[v^~]?\d+\.\d|\d+(\.\d+)?x\.")  # As in react@18.2.0 and logo@2x.png.
FILE_ENDINGS = {"png", "jpg", "jpeg", "gif", "svg", "webp", "css", "js", "json", "html", "service"}
OCTETS = re.compile(r"\.[0-9]{1,3}+\.[0-9]{1,3}+\.[0-9]{1,3}+(?![A-Za-z0-9_]|\.[0-9])")
OCTET_BACKWARDS = re.compile(r"[0-9]{1,3}+(?![A-Za-z0-9_]|\.[0-9])")
NUMBERING = re.compile(
    r"(?:version|\bver|\bv|\brelease|\bbuild|\bupdate|firmware|section|\bsec|chapter|clause|paragraph"
    r"|\bfig|figure|\btable|\boid|§|[=<>~]=)s?(?: is| of| number)?[\s.:=_\"'(#]{0,6}\Z",
    re.IGNORECASE,
)
GROUPS = re.compile(r":(?<=(?<![\w:])[23][0-9A-Fa-f]{3}:)[0-9A-Fa-f:]{2,34}(?<!:)(?![A-Za-z0-9_])")
LOOKS_BACK = 64


def _is_public(address: str) -> bool:
    try:
        return (parsed := ip_address(address)).is_global and not parsed.is_multicast
    except ValueError:
        return False


def _mailbox(before: str, match: re.Match[str]) -> int:
    found = MAILBOX_BACKWARDS.match(before[::-1])
    is_other = VERSION.match(match[1]) or match[2].lower() in FILE_ENDINGS
    return 0 if not found or is_other or found[0][::-1] == "git" else found.end()


def _first_octet(before: str, match: re.Match[str]) -> int:
    if not (found := OCTET_BACKWARDS.match(before[::-1])):
        return 0
    words, octet = before[: -found.end()], before[-found.end() :]
    return found.end() if _is_public(octet + match[0]) and not NUMBERING.search(words[-24:]) else 0


def _first_group(before: str, match: re.Match[str]) -> int:
    address = before[-4:] + match[0]
    is_slice = len(list(filter(None, address.split(":")))) < 3  # Python's [2000::2] is an address.
    return 0 if is_slice or not _is_public(address) else 4


def _masked(
    text: str, pattern: re.Pattern[str], start: Callable[[str, re.Match[str]], int], mask: str
) -> str:
    """`start` gives how much of the text before a match is of its address, or 0 if it is none."""
    parts, done = [], 0
    for match in pattern.finditer(text):
        if size := start(text[max(done, match.start() - LOOKS_BACK) : match.start()], match):
            parts += [text[done : match.start() - size], mask]
            done = match.end()
    return "".join([*parts, text[done:]]) if parts else text


def pii(text: str) -> str:
    if "@" in text:
        text = _masked(text, DOMAIN, _mailbox, "email@example.com")
    if ":" in text:
        text = _masked(text, GROUPS, _first_group, "2001:db8::1")
    return _masked(text, OCTETS, _first_octet, "192.0.2.1")
