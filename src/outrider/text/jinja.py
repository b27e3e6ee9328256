"""The dialect of Jinja that chat templates are written in. Imported on first use, as Jinja is slow to load."""

import json
import re
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from outrider.text.render_limits import joined, step


def compile_template(source: str) -> Template:
    """Templates come with downloaded models, so they run in a sandbox and cannot change their arguments."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
    return environment.from_string(source)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Keeps to the limits. A loop over messages or tools looks something up on each way round."""

    concat = staticmethod(joined)

    def getattr(self, obj: Any, attribute: str) -> Any:
        step()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        step()
        return super().getitem(obj, argument)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which is not what the models were trained on.
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return encoder.encode(value) if indent is None else joined(encoder.iterencode(value))  # Indents multiply.


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


def _format_now(format: str) -> str:
    if sys.platform == "win32":  # which writes %#d for %-d, a number without padding
        format = re.sub("%[%-]", lambda found: found[0].replace("-", "#"), format)
    return datetime.now().strftime(format)
