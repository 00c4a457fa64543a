"""Decide whether a record's value is one that `where` asks for."""

import re
import struct
from decimal import Decimal
from functools import cache

# A leading zero marks a code, such as a postcode, not a number.
NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})(\.[0-9]*)?([eE][-+]?[0-9]{1,3})?")
BOOLEANS = ("true", "false")
LARGEST_FLOAT32 = 3.4e38


def as_text(value: object) -> str:
    """A value as it is stored in the options, so that CSV's "1" equals JSON's 1."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def is_number_or_boolean(text: str) -> bool:
    return text.lower() in BOOLEANS or bool(NUMBER.fullmatch(text))


class Wanted:
    def __init__(self, values: tuple[str, ...]) -> None:
        self.texts = frozenset(values)
        self.booleans = {value.lower() for value in values} & {*BOOLEANS}
        numbers = [value for value in values if NUMBER.fullmatch(value)]
        self.numbers = set(map(Decimal, numbers))
        # YAML would have made 3.1 of 3.10, so a value that is still spelled 3.10 is meant as text.
        self.cells = {Decimal(n) for n in numbers if n.lstrip("-").isdigit() or n == str(float(n))}
        # A float32 column holds 0.1 as 0.10000000149.
        fractions = [float(n) for n in self.numbers if n != int(n) and abs(n) < LARGEST_FLOAT32]
        self.floats = {*fractions, *(struct.unpack("f", struct.pack("f", n))[0] for n in fractions)}

    def accepts(self, value: object, is_cell: bool = False) -> bool:
        if isinstance(value, str):
            return value in self.texts or (is_cell and self._accepts_cell(value.strip()))
        if isinstance(value, bool):
            return as_text(value) in self.booleans
        if isinstance(value, int | float | Decimal):
            return value in self.numbers or value in self.floats or str(value) in self.texts
        if isinstance(value, list):
            return any(map(self.accepts, value))
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        return text in self.texts

    def _accepts_cell(self, cell: str) -> bool:
        if self.cells and NUMBER.fullmatch(cell):
            return Decimal(cell) in self.cells
        return cell.lower() in self.booleans


@cache
def wanted(*values: str) -> Wanted:
    return Wanted(values)
