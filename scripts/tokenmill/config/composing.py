"""The settings for what happens to a record before the tokenizer: `edit` and `chat`."""

from typing import Literal

from tokenmill.base.sections import Section

# Each built-in edit is the function of that name in edit/NAME.py. Raise its number when the same
# text gives another result.
EDITS = {"pii": 1, "c4_lines": 1}


class ChatSettings(Section, kw_only=True):
    field: str | None = None
    template: str | None = None
    loss: Literal["all", "assistant"] = "all"
