"""From a source's `edit`, `chat` and `special_tokens` to what its jobs do with each record."""

from contextlib import suppress
from pathlib import Path

from tokenmill.base.errors import UsageError, about, require
from tokenmill.base.sections import listed
from tokenmill.config.composing import EDITS, ChatSettings
from tokenmill.config.model import Config
from tokenmill.plan.attributes import function_attribute
from tokenmill.plan.model import ChatPlan, Composition, Edit
from tokenmill.tokenizer.load import template_beside
from tokenmill.tokenizer.vocabulary import DataTokenizer, token_name

PROBE = {"messages": [{"role": role, "content": "Hi."} for role in ("user", "assistant") * 2]}
# With these, Megatron takes every EOS for the end of a document.
ENDS_AT_EOS = ("--reset-attention-mask", "--reset-position-ids")


def _own_template(source: str, tokenizer: DataTokenizer) -> str:
    vocabulary = tokenizer.vocabulary
    stated = template_beside(source, vocabulary) or vocabulary.settings.get("chat_template")
    if isinstance(stated, list):
        stated = {entry.get("name"): entry.get("template") for entry in stated}.get("default")
    require(
        isinstance(stated, str), f"{source} has no chat template. Name a file in `chat.template`."
    )
    return str(stated)


def _try_out(config: Config, chat: ChatPlan, tokenizer: DataTokenizer) -> None:
    import jinja2

    from tokenmill.tokenizer.chat import BadChat, ChatTemplate
    from tokenmill.tokenizer.markers import Markers

    try:
        template = ChatTemplate(chat.template, chat.variables, Markers(tokenizer))
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"its template, line {error.lineno}: {error.message}. Mend it.") from None
    with suppress(BadChat):  # It may insist on a system prompt. The records will tell.
        text, eos = template.render(PROBE, False).text, tokenizer.name_of(tokenizer.special.eos)
        ends_turns_with_eos = eos and eos in text.rpartition("Hi.")[0]
        for name, settings in config.trainers.items() if ends_turns_with_eos else ():
            require(
                not any(flag in str(settings.args) for flag in ENDS_AT_EOS),
                f"its template ends turns with the EOS, {eos}, and the flags of trainers.{name} "
                "cut attention there, so no answer would see its question. Name another token in "
                "`tokenizer.eos_token`.",
            )


def _chat(config: Config, settings: ChatSettings, tokenizer: DataTokenizer | None) -> ChatPlan:
    if tokenizer is None or tokenizer.vocabulary.is_sentencepiece:
        raise UsageError(
            "a SentencePiece model does not say how spaces follow a special token, so the ids "
            "could differ from transformers'. Set `tokenizer.source` to a tokenizer.json's folder."
        )
    if settings.template:
        path = Path(settings.template).expanduser()
        require(
            path.is_file(), f"its template {str(path)[:80]!r} is no file. Give a Jinja file's path."
        )
        template = path.read_text("utf-8-sig")
    else:
        template = _own_template(config.tokenizer.source or "", tokenizer)
    vocabulary = tokenizer.vocabulary
    names = {f"{role}_token": vocabulary.usual_name(role, tokenizer.ids) for role in ("bos", "eos")}
    names |= {k: token_name(v) for k, v in vocabulary.settings.items() if k.endswith("_token")}
    variables = {key: name for key, name in names.items() if name and key in template}
    _try_out(config, chat := ChatPlan(template, variables, settings.loss == "assistant"), tokenizer)
    return chat


def plan_composition(config: Config, name: str, tokenizer: DataTokenizer | None) -> Composition:
    source, found = config.sources[name], Composition()
    for edit in listed(source.edit):
        with about("edit"):
            key = str(EDITS[edit]) if edit in EDITS else function_attribute(edit).key
        found.edits.append(Edit(edit, key))
        if edit not in EDITS:
            found.fields = tuple(listed(source.fields))
    if settings := source.chat_settings:
        with about("chat"):
            found.chat = _chat(config, settings, tokenizer)
    found.has_markers = source.has_markers
    return found
