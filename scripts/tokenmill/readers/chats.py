"""Find the chat in a record. Readers pass it on as JSON, in the form that templates expect."""

import json
from typing import Any

from tokenmill.base.errors import name_some
from tokenmill.readers.fields import MissingField, NotText, find, name_keys

Chat = dict[str, Any]  # It has `messages`, and perhaps `tools`.
USUAL_FIELDS = ("messages", "conversations")
TOOLS = "tools"
SHAREGPT_KEYS = {"from": "role", "value": "content"}
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
SHAREGPT_ROLES |= {"model": "assistant", "observation": "tool"}
MOST_MESSAGES = 2000  # Finding the answers renders a chat once for each.


def _listed(value: Any, what: str) -> list[Any]:
    if isinstance(value, str):  # A table's cell holds it as JSON.
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise NotText(f"{what} is a text, not a list; for plain text, remove `chat`") from None
    columns = list(value.values()) if isinstance(value, dict) else []
    if all(isinstance(each, list) for each in columns) and len(set(map(len, columns))) == 1:
        # This is how Arrow stores turns.
        return [dict(zip(value, turn, strict=True)) for turn in zip(*columns, strict=True)]
    if not isinstance(value, list):
        raise NotText(f"{what} is a {type(value).__name__}, not a list")
    return value


def _without_nulls(value: Any) -> Any:
    """Parquet gives every message the keys that any has."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _message(turn: object) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise NotText(f"a message is a {type(turn).__name__}, not an object")
    names = {} if "role" in turn else SHAREGPT_KEYS
    message = {names.get(key, key): value for key, value in _without_nulls(turn).items()}
    role, content = message.pop("role", None), message.pop("content", None)
    if not isinstance(role, str) or (content is None and "tool_calls" not in message):
        raise NotText(
            f"a message has the keys {name_some(map(repr, turn))}, but needs `role` and `content`, "
            "or `from` and `value`"
        )
    parts = content if isinstance(content, list) else []
    if parts and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in parts):
        content = "".join(part["text"] for part in parts)
    if not isinstance(content, str | None):
        raise NotText(f"a message's content is a {type(content).__name__} that is not all text")
    role = role.strip().lower()
    return {"role": SHAREGPT_ROLES.get(role, role), "content": content or "", **message}


def chat_in(record: dict[str, Any], fields: tuple[str, ...]) -> str:
    for field in fields:
        if (turns := find(record, field)) is not None:
            break
    else:
        seen = name_keys(record)
        raise MissingField(f"there is no {fields[0]!r} (keys seen: {seen}); set `chat.field`")
    if len(turns := _listed(turns, repr(field))) > MOST_MESSAGES:
        raise NotText(f"the chat has over {MOST_MESSAGES:,} messages, which is the limit")
    chat: Chat = {"messages": list(map(_message, turns))}
    # ShareGPT's files keep the system prompt beside the turns.
    system, roles = record.get("system"), [message["role"] for message in chat["messages"]]
    if isinstance(system, str) and system.strip() and "system" not in roles:
        chat["messages"].insert(0, {"role": "system", "content": system})
    if tools := record.get(TOOLS):
        chat[TOOLS] = _without_nulls(_listed(tools, repr(TOOLS)))
    return json.dumps(chat, ensure_ascii=False, default=str)


def text_places(chat: Chat) -> list[tuple[Any, Any]]:
    """Where each of the messages' texts is, as its holder and its key there."""

    def within(holder: Any) -> list[tuple[Any, Any]]:
        places = []
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(value, dict | list):
                places += within(value)
            elif isinstance(value, str) and value and key not in ("role", "type", "id", "name"):
                places.append((holder, key))
        return places

    return within(chat["messages"])
