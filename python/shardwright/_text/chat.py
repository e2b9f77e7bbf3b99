"""A model's chat templates, rendered as `transformers` renders them."""

import datetime
import json
import re
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.sandbox
from jinja2 import nodes

from shardwright._text import markers
from shardwright._text.conversations import Conversation
from shardwright._text.errors import BadRecordError
from shardwright._text.forms import forms_of
from shardwright._text.messages import Message
from shardwright._text.vocabulary import Vocabulary, read_json

_GENERATION = re.compile(r"{%([-+]?)\s*(end)?generation\s*([-+]?)%}")
_TAG = re.compile(r"<\S+>|\[\S+\]|/\w+")
_DICT_ATTRIBUTES = frozenset(dir(dict))


class TemplateRefusalError(BadRecordError):
    """The template raised an error."""

    @property
    def is_deliberate(self) -> bool:
        """Whether it called `raise_exception`, which gives its author's words for the cause."""
        return type(self.__cause__) is jinja2.TemplateError


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with the same answers to the checks in which a template spends its time."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._is_safe: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # The sandbox decides by the object's type and the attribute's name alone.
        key = (type(obj), attr)
        if key not in self._is_safe:
            self._is_safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._is_safe[key]

    def getattr(self, obj: Any, attribute: str) -> Any:
        # The sandbox reaches `message.role` by way of an AttributeError, which is much slower.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


class Compiled(NamedTuple):
    jinja: jinja2.Template
    has_generation_tags: bool
    tags: re.Pattern[str]  # It finds those that the template may look for in a text, as </think>.
    literals: str  # All the text that the template itself can write.
    variables: frozenset[str]  # It reads these, and does not set them itself.


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _own_sources(vocabulary: Vocabulary) -> dict[str, str]:
    """Returns the tokenizer's templates by name. Template files override those in its settings."""
    folder = vocabulary.folder
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        files = {"default": folder / "chat_template.jinja"} | files
    if files:
        return {name: path.read_text("utf-8-sig") for name, path in files.items()}
    given = (read_json(folder / "chat_template.json") | vocabulary.settings).get("chat_template")
    if isinstance(given, list):
        given = {each.get("name"): each.get("template") for each in given if isinstance(each, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    return {name: source for name, source in named.items() if isinstance(source, str)}


def _sources_of(vocabulary: Vocabulary, path: Path | None) -> dict[str, str]:
    own = _own_sources(vocabulary)
    if path is not None:
        is_name = str(path) in own and not path.exists()
        return {"default": own[str(path)] if is_name else path.read_text("utf-8-sig")}
    if not own:
        raise ValueError(
            f'"{vocabulary.folder}" has no chat template. Use an instruction-tuned model\'s '
            "tokenizer, or give --chat-template"
        )
    return own


class Template:
    """The tokenizer's templates, or the one that `path` names. They run in Jinja's sandbox."""

    def __init__(self, vocabulary: Vocabulary, path: Path | None = None) -> None:
        self.sources = _sources_of(vocabulary, path)
        self._compiled: dict[str, Compiled] = {}
        self._environment = _Environment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._environment.filters |= {"tojson": _to_json, "generated": markers.generated}
        now = datetime.datetime.now().astimezone()
        self._environment.globals |= {"raise_exception": _refuse, "strftime_now": now.strftime}
        self._environment.globals |= {"documents": None} | vocabulary.special_tokens()
        if "default" in self.sources:
            self._compile("default")

    def choose(self, conversation: Conversation) -> Compiled:
        name = "tool_use" if conversation.tools and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise ValueError(
                f"the tokenizer has the chat templates {sorted(self.sources)}, and no default. "
                "Name one with --chat-template"
            )
        return self._compiled.get(name) or self._compile(name)

    def render(self, conversation: Conversation, prompt: bool = False) -> str:
        """Renders a conversation, with markers where the template has `generation` tags."""
        jinja = self.choose(conversation).jinja
        given = {"messages": conversation.messages, "tools": conversation.tools}
        try:
            return jinja.render(conversation.variables | given, add_generation_prompt=prompt)
        except Exception as error:  # A template's expressions can raise anything.
            cause = markers.without(str(error))
            raise TemplateRefusalError(f"the chat template refuses it: {cause}") from error

    def prompt(self, messages: list[Message]) -> str:
        """Renders a conversation up to where the assistant's answer would begin."""
        conversation = Conversation(messages, None, {}, [False] * len(messages))
        tags, refusals = self.choose(conversation).tags, []
        for form in forms_of(conversation):
            try:
                marked = markers.Marked(form, tags)
                marked.locate(self.render(marked.conversation, prompt=True))
                return markers.without(self.render(form, prompt=True))
            except BadRecordError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _compile(self, name: str) -> Compiled:
        source, count = _GENERATION.subn(
            lambda tag: f"{{%{tag[1]} {'endfilter' if tag[2] else 'filter generated'} {tag[3]}%}}",
            self.sources[name],
        )
        try:
            tree = self._environment.parse(source)
            constants = {n.value for n in tree.find_all(nodes.Const) if isinstance(n.value, str)}
            literals = constants | {node.data for node in tree.find_all(nodes.TemplateData)}
            names = list(tree.find_all(nodes.Name))
            variables = frozenset(n.name for n in names) - {
                n.name for n in names if n.ctx != "load"
            }
            jinja = self._environment.from_string(tree)
        except (jinja2.TemplateError, RecursionError) as error:
            raise ValueError(f"the chat template cannot be read: {error}") from error
        jinja.globals = dict(jinja.globals)  # Each render copies them, and a ChainMap is slow.
        tags = markers.any_of(filter(_TAG.fullmatch, map(str.strip, constants)))
        self._compiled[name] = Compiled(jinja, count > 0, tags, "\0".join(literals), variables)
        return self._compiled[name]
