"""A checkpoint's chat templates, found and rendered as transformers' `apply_chat_template` does."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baracuda.errors import InvalidInput

from .files import ModelFiles

Message = Mapping[str, Any]

# Marks where a message ends in the rendered text. Its space shows whether the template trims the message.
_END_MARK = "BARACUDA_END_OF_MESSAGE "
# The options of `apply_chat_template` that shape its result, each with the value that gives a plain list of ids.
_RESULT_OPTIONS = {
    "tokenize": True,
    "return_dict": False,
    "return_tensors": None,
    "return_assistant_tokens_mask": False,
    "padding": False,
    "truncation": False,
    "max_length": None,
    "tokenizer_kwargs": None,
}


class ChatTemplates:
    def __init__(self, name: str, sources: Callable[[], dict[str, str]], special_tokens: Mapping[str, str]) -> None:
        self._name, self._read_sources, self._special_tokens = name, sources, special_tokens

    def render(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        """The text of a conversation. By default the assistant's turn is opened after it."""
        variables = {**self._special_tokens, "tools": None, "documents": None, **arguments}
        for name, value in _RESULT_OPTIONS.items():
            if variables.pop(name, value) is not value:
                raise InvalidInput(f"encode_chat: it returns a list of ids, so expected {name}={value} or no {name}")
        if "messages" in variables:
            raise InvalidInput("encode_chat: expected the messages as the first argument, got messages=")
        _check_messages(messages)
        for name in ("tools", "documents"):
            if variables[name] is not None and not _is_list_of_dicts(variables[name]):
                raise InvalidInput(f"encode_chat: expected {name} to be a list of dicts, got {variables[name]!r:.200}")

        source = self._source(variables.pop("chat_template", None), has_tools=variables["tools"] is not None)
        continued = variables.pop("continue_final_message", False)
        if variables.setdefault("add_generation_prompt", not continued) and continued:
            raise InvalidInput("encode_chat: expected add_generation_prompt or continue_final_message, got both")
        if not continued:
            return self._render(source, messages, variables)
        field = continued if isinstance(continued, str) else "content"
        text = self._render(source, [*messages[:-1], _with_end_mark(messages[-1], field)], variables)
        before, mark, after = text.rpartition(_END_MARK.strip())
        if not mark:
            raise InvalidInput(f"encode_chat: cannot continue the final {field}, which the chat template leaves out")
        return before if after.startswith(" ") else before.rstrip()

    def after_reply(self) -> str:
        """What the template writes after an assistant's message; nothing if there is no template that takes one."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _END_MARK}]
        try:
            return self.render(chat, {"add_generation_prompt": False}).partition(_END_MARK.strip())[2].strip()
        except InvalidInput:
            return ""

    def _render(self, source: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        try:
            return _compile(source).render({**variables, "messages": messages})
        except Exception as error:  # A template's expressions raise whatever Python does.
            raise InvalidInput(f"model: the chat template of {self._name} failed: {error}") from error

    def _source(self, choice: Any, has_tools: bool) -> str:
        """`choice` is the name of one of the checkpoint's templates, or a template's text."""
        if choice is not None:
            if not isinstance(choice, str) or not (choice in self._sources or "{" in choice):
                raise InvalidInput(
                    f"encode_chat: expected chat_template to be a template or one of {sorted(self._sources)}, "
                    f"got {choice!r:.200}"
                )
            return self._sources.get(choice, choice)
        if has_tools and "tool_use" in self._sources:
            return self._sources["tool_use"]
        if "default" in self._sources:
            return self._sources["default"]
        if self._sources:
            raise InvalidInput(
                f"model: {self._name} has no default chat template; give chat_template= one of {sorted(self._sources)}"
            )
        raise InvalidInput(f"model: {self._name} has no chat template; give it plain text (--raw)")

    @cached_property
    def _sources(self) -> dict[str, str]:
        return self._read_sources()


def template_sources(files: ModelFiles) -> dict[str, str]:
    """Template files take the place of the tokenizer config's entry. A processor's file is the last resort."""
    file_names = {"default": "chat_template.jinja"} if files.has("chat_template.jinja") else {}
    for path in files.folder.glob("additional_chat_templates/*.jinja"):
        file_names[path.stem] = f"{path.parent.name}/{path.name}"
    if file_names:
        return {name: files.text(file_name) for name, file_name in file_names.items()}
    for file_name in ("tokenizer_config.json", "chat_template.json"):
        if entry := files.json(file_name).get("chat_template"):
            return _named_sources(entry, file_name)
    return {}


def _named_sources(entry: Any, file_name: str) -> dict[str, str]:
    if _is_list_of_dicts(entry):
        sources = {str(item.get("name")): item.get("template") for item in entry}
    else:
        sources = entry if isinstance(entry, dict) else {"default": entry}
    if not all(isinstance(source, str) for source in sources.values()):
        raise InvalidInput(f"model: expected chat_template in {file_name} to be text, or a list of names and templates")
    return sources


def _is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)


def _check_messages(messages: Any) -> None:
    if not _is_list_of_dicts(messages) or not messages:
        raise InvalidInput(
            f'encode_chat: expected a string or a list of {{"role": ..., "content": ...}}, got {messages!r:.200}'
        )
    for index, message in enumerate(messages):
        # A template would render a misspelt key as an empty turn.
        if not isinstance(message.get("role"), str) or message.keys().isdisjoint(("content", "tool_calls")):
            raise InvalidInput(f"encode_chat: expected a role and a content in message {index}, got {message!r:.200}")


def _with_end_mark(message: Message, field: str) -> Message:
    content = message.get(field)
    if isinstance(content, str):
        return {**message, field: content + _END_MARK}
    parts = list(message[field]) if _is_list_of_dicts(content) else []
    for index in reversed(range(len(parts))):
        if "text" in parts[index]:
            parts[index] = _with_end_mark(parts[index], "text")
            return {**message, field: parts}
    raise InvalidInput(f"encode_chat: expected text to continue in the final message's {field}, got {content!r:.200}")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body, in its own scope."""

    tags = {"generation"}  # noqa: RUF012 (jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body, lineno=line)

    def _body(self, caller: Any) -> Any:
        return caller()


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    # The template comes with the download, so it runs in jinja's sandbox.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    return sandbox.from_string(source, globals={"raise_exception": _raise_exception, "strftime_now": _strftime_now})


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """jinja's own filter sorts the keys and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
