"""Render a chat with a template, as transformers does, and find the answers in the result."""

import json
import re
from datetime import datetime
from itertools import accumulate, islice
from os.path import commonprefix
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill.readers.chats import Chat
from tokenmill.tokenizer.markers import Markers

# Unicode reserves these for a program's own use. Two that a chat lacks serve as its signs.
NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]
GENERATION = re.compile(r"\{%[-+]?\s*generation\b")
TODAY = datetime(2026, 1, 1)  # A shard must not depend on the day that it is made.
TAIL = 40


class BadChat(Exception):
    pass


class Rendered(NamedTuple):
    text: str
    escape: str  # It stands inside each marker that a message spells.
    edges: list[int]  # The start and the end of each answer.


class _Generation(Extension):
    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
        call = self.call_method("enclose", [jinja2.nodes.Name("answer_signs", "load")])
        return jinja2.nodes.CallBlock(call, [], [], body).set_lineno(line)

    def enclose(self, sign: str, caller: Any) -> str:
        return f"{sign}{caller()}{sign}"


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def compile_template(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": TODAY.strftime}
    return sandbox.from_string(source)


class ChatTemplate:
    def __init__(self, source: str, variables: dict[str, str], markers: Markers) -> None:
        self.template, self.variables, self.markers = compile_template(source), variables, markers
        self.has_blocks = bool(GENERATION.search(source))

    def _escaped(self, value: Any, escape: str) -> Any:
        if isinstance(value, str):
            while self.markers.pattern.search(value):  # One marker may overlap another.
                value = self.markers.pattern.sub(lambda m: m[0][0] + escape + m[0][1:], value)
            return value
        if isinstance(value, dict):
            return {self._escaped(k, escape): self._escaped(v, escape) for k, v in value.items()}
        return [self._escaped(each, escape) for each in value] if isinstance(value, list) else value

    def _render(
        self, chat: Chat, count: int | None = None, asks: bool = False, sign: str = ""
    ) -> str:
        messages = chat["messages"][:count]
        given = {"messages": messages, "tools": chat.get("tools"), "documents": None}
        try:
            return self.template.render(
                self.variables | given, add_generation_prompt=asks, answer_signs=sign
            )
        except Exception as error:  # A template may raise anything.
            raise BadChat(f"the template refuses it ({error})") from None

    def _start(self, chat: Chat, whole: str, number: int, after: int) -> int:
        """An answer starts where the prompt for it ends, or else where its own text does."""
        if number:
            plain, prompt = (self._render(chat, number, asks) for asks in (False, True))
            shared = len(commonprefix([prompt, whole]))  # noqa: RUF071
            if prompt != plain and (shared == len(prompt) or shared > len(plain)):
                return shared
            asked = chat["messages"][number - 1]["content"].strip()[-TAIL:]
            found = whole.find(asked, after)
            after = len(plain) if whole.startswith(plain) else max(after, found + len(asked))
        return whole.find(chat["messages"][number]["content"].strip(), after)

    def _end(self, chat: Chat, whole: str, number: int, start: int) -> int:
        """An answer ends with its marker. The line feed after that is the template's."""
        if whole.startswith(so_far := self._render(chat, number + 1)):
            found = list(self.markers.pattern.finditer(so_far, start))
            if not found or so_far[found[-1].end() :].strip():
                return len(so_far)
            # Some templates close the whole chat with an EOS, on a line of its own.
            is_eos = len(found) > 1 and found[-1][0] == self.variables.get("eos_token")
            is_apart = is_eos and so_far[found[-2].end() : found[-1].start()].isspace()
            return found[-2 if is_apart else -1].end()
        # Some templates rewrite an answer once another follows, as by leaving out its reasoning.
        tail = chat["messages"][number]["content"].strip().rpartition("\n")[2][-TAIL:]
        at = whole.find(tail, start)
        marker = self.markers.pattern.search(whole, at + len(tail)) if at >= 0 else None
        return marker.end() if marker else -1

    def _answers(self, chat: Chat, whole: str) -> list[int]:
        edges = [0]
        for number, message in enumerate(chat["messages"]):
            if message["role"] == "assistant":
                start = self._start(chat, whole, number, edges[-1])
                end = self._end(chat, whole, number, max(0, start))
                if not edges[-1] <= start <= end:
                    raise BadChat(
                        f"its message {number + 1} cannot be found in what the template makes of "
                        "it; put {% generation %} around the answers there"
                    )
                edges += [start, end]
        return edges[1:]

    def _with_end_marker(self, whole: str, end: int) -> int:
        """A block may leave out the marker that ends its answer, and the model must learn that."""
        marker = self.markers.pattern.match(whole, end)
        ends = [m.end() for m in self.markers.pattern.finditer(whole, max(0, end - 2 * TAIL), end)]
        is_closed = ends and not whole[ends[-1] : end].strip()
        return marker.end() if marker and not is_closed else end

    def render(self, chat: Chat, finds_answers: bool) -> Rendered:
        spelled = json.dumps(chat, ensure_ascii=False)
        if len(unused := list(islice((c for c in NONCHARACTERS if c not in spelled), 2))) < 2:
            raise BadChat("it holds nearly all of Unicode's noncharacters")
        escape, sign = unused
        chat = self._escaped(chat, escape)
        if not (finds_answers and self.has_blocks):
            whole = self._render(chat)
            return Rendered(whole, escape, self._answers(chat, whole) if finds_answers else [])
        parts = self._render(chat, sign=sign).split(sign)
        whole, edges = "".join(parts), list(accumulate(map(len, parts[:-1])))
        edges[1::2] = (self._with_end_marker(whole, end) for end in edges[1::2])
        return Rendered(whole, escape, edges)
