"""Call the user's MODULE:FUNCTION, and refuse any result that is not one value for each text."""

import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module

from tokenmill.base.errors import TokenmillError
from tokenmill.config.curation import FUNCTION
from tokenmill.formats.attributes import JSON, Values
from tokenmill.plan.attributes import function_attribute
from tokenmill.plan.model import Attribute

EXAMPLE = 'Return one value for each text, by column, such as {"score": [0.1, 0.9]}.'


class UserFunction:
    def __init__(self, attribute: Attribute) -> None:
        self.name, match = attribute.name, FUNCTION.fullmatch(attribute.name)
        self.columns: list[str] | None = None
        assert match is not None
        if function_attribute(self.name) != attribute:
            raise TokenmillError(
                f"the code of {self.name} changed after this run began. Run again."
            )
        sys.path.insert(0, os.getcwd())
        # Python would trust its cached bytecode after an edit within the same second.
        sys.dont_write_bytecode = True
        with self._blamed():
            self.function = getattr(import_module(match["module"]), match["name"])

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # The user's code may raise anything.
            traceback.print_exc()
            raise TokenmillError(
                f"{self.name} raised {type(error).__name__}: {error}. This job's log has the "
                "traceback. Mend it, and run again."
            ) from None

    def _refusal(self, cause: str) -> TokenmillError:
        return TokenmillError(f"{self.name} {cause}. {EXAMPLE}")

    def __call__(self, texts: list[str]) -> dict[str, Values]:
        with self._blamed():
            result = self.function(list(texts))
        if not isinstance(result, Mapping) or not result:
            raise self._refusal(f"returned no mapping of columns, but a {type(result).__name__}")
        for name in result:
            if not isinstance(name, str) or name in ("", "tokens") or name.endswith(JSON):
                raise self._refusal(f"may not name a column {name!r}")
        self.columns = self.columns or sorted(result)
        if sorted(result) != self.columns:
            raise self._refusal(f"returned the columns {sorted(result)}, but before {self.columns}")
        columns = {}
        for name in self.columns:
            # This makes plain values of an array or a tensor, on whatever device.
            values = result[name].tolist() if hasattr(result[name], "tolist") else result[name]
            if not isinstance(values, list | tuple) or len(values) != len(texts):
                raise self._refusal(f"did not give {name!r} a list of {len(texts):,} values")
            columns[name] = Values.of(v.tolist() if hasattr(v, "tolist") else v for v in values)
        return columns
