"""Which attributes a source needs, and the keys that name their files."""

from importlib.util import find_spec
from typing import Any

from tokenmill.base.errors import require
from tokenmill.base.files import digest
from tokenmill.base.sections import listed
from tokenmill.config.curation import FUNCTION
from tokenmill.config.filters import FILTERS
from tokenmill.config.groups import CLUSTER_SIZE
from tokenmill.config.model import Config
from tokenmill.plan.model import Attribute
from tokenmill.plan.user_code import code_checksum

# Raise one when the same text gives other values.
VERSIONS = {"field": 1, "quality": 2, "signature": 2, "language": 2, "function": 1}
LANGUAGE_COLUMNS = ("language", "language_score")


def _attribute(kind: Any, name: str = "", *more: object) -> Attribute:
    return Attribute(kind, name, f"{kind}-{digest(VERSIONS[kind], name, *more, length=12)}")


def function_attribute(name: str) -> Attribute:
    match = FUNCTION.fullmatch(name)
    assert match is not None
    code = None if match["version"] else code_checksum(match["module"])
    return _attribute("function", name, code)


def counts_clusters(config: Config, source: str, column: str) -> bool:
    """Whether a column of `group_by` is the size of a document's cluster of near-duplicates."""
    is_field = column in listed(config.sources[source].fields)
    return column == CLUSTER_SIZE and bool(config.sample.near) and not is_field


def uses_clusters(config: Config) -> bool:
    grouped = (name for name, source in config.sources.items() if CLUSTER_SIZE in source.group_by)
    return any(counts_clusters(config, name, CLUSTER_SIZE) for name in grouped)


def plan_attributes(config: Config, name: str, signed: bool) -> list[Attribute]:
    """Computed ones come first, since their columns hide a record's fields of the same names.

    With `signed`, there are signatures even if the config asks for no near-duplicates.
    """
    source = config.sources[name]
    computed = dict.fromkeys(listed(source.annotate))
    found = [function_attribute(each) for each in computed if FUNCTION.fullmatch(each)]
    taken = {"tokens"}
    if "language" in computed:
        require(
            find_spec("py3langid"),
            "`annotate: language` needs an extra. Run `pip install py3langid==0.4.0`.",
        )
        found.append(_attribute("language"))
        taken.update(LANGUAGE_COLUMNS)
    if source.filters or computed.keys() & FILTERS.keys():
        found.append(_attribute("quality"))
    if config.sample.near or signed:
        found.append(_attribute("signature"))
    grouped = (key for key in source.group_by if not counts_clusters(config, name, key))
    fields = dict.fromkeys([*listed(source.fields), *source.keep, *grouped])
    return found + [_attribute("field", field) for field in fields if field not in taken]
