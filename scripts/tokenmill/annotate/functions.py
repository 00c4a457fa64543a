"""Call the user's MODULE:FUNCTION, and refuse any result that is not one value for each text."""

from collections.abc import Mapping

from tokenmill.base.errors import TokenmillError
from tokenmill.formats.attributes import JSON, Values
from tokenmill.plan.model import Attribute
from tokenmill.plan.user_function import UserFunction

EXAMPLE = 'Return one value for each text, by column, such as {"score": [0.1, 0.9]}.'


class ScoringFunction:
    def __init__(self, attribute: Attribute) -> None:
        self.name, self.function = attribute.name, UserFunction(attribute.name, attribute.key)
        self.columns: list[str] | None = None

    def _refusal(self, cause: str) -> TokenmillError:
        return TokenmillError(f"{self.name} {cause}. {EXAMPLE}")

    def __call__(self, texts: list[str]) -> dict[str, Values]:
        result = self.function(texts)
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
