"""Lists the commands, and turns their failures into exit statuses."""

import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from importlib import import_module
from typing import Annotated, Any, NoReturn, get_args

import typer
from typer.core import TyperCommand

from outrider.cli.completion import CommandLine
from outrider.cli.output import note, prepare_streams
from outrider.errors import InputError

# Each is the function of that name in the module of that name.
COMMANDS = {
    "generate": "Stream an answer to a prompt, or to each one in a file.",
    "chat": "Hold a conversation in the terminal.",
    "serve": "Serve models to agents, clients and a chat page.",
    "pull": "Download and pack a model, with its drafter.",
    "list": "Show the models on this machine, with their sizes and drafters.",
    "train": "Train a drafter for a model, on that model's own answers.",
    "learn": "Adapt a model's drafter to what --remember has kept.",
    "inspect": "Say whether a drafter fits its target, and if not, why.",
    "bench": "Compare speculative decoding with plain, and with llama.cpp.",
    "export": "Write a model and its drafter as an ExecuTorch program.",
}


def run(arguments: list[str], imported: Callable[[], None] = lambda: None) -> None:
    prepare_streams()
    try:
        completed = CommandLine() if os.environ.get("_OUTRIDER_COMPLETE") else None
        words = completed.words[1:] if completed else arguments
        app = _build_app(next((word for word in words if not word.startswith("-")), None), completed)
        imported()
        app(arguments, prog_name="outrider", help_option_names=["-h", "--help"], max_content_width=120)
    except InputError as error:
        _fail(str(error), 2)
    except MemoryError:
        _fail("Out of memory. Try a smaller model, --precision int4, or less --kv-memory or --concurrency.", 2)
    except RuntimeError as error:
        if "can't start new thread" not in str(error):
            raise
        from outrider.machine import MORE_THREADS

        _fail(f"The system allows this process no further thread. {MORE_THREADS}", 1)
    except OSError as error:
        # Python would try once more to write what is buffered, and complain, as it exits.
        sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
        _fail(str(error), 1)


class _Command(TyperCommand):
    """Typer refuses a stray argument too, but without its usual causes."""

    allow_extra_args = True

    def invoke(self, ctx: Any) -> Any:
        if ctx.args:
            mend = f"See outrider {self.name} --help."
            if any("--model" in parameter.opts for parameter in self.params):
                mend = "Name a model with --model, and put quotes around a text that has spaces."
            raise InputError(f"{self.name} does not expect the argument {ctx.args[0][:100]!r}. {mend}")
        return super().invoke(ctx)


def _build_app(chosen: str | None, completed: CommandLine | None) -> typer.Typer:
    """Only the chosen command is imported. The others need no more than their line in the help."""
    # Plain help and errors, which need no slow import and interpret no markup.
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=chosen is None or completed is not None,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    app.callback()(_root)
    for name, summary in COMMANDS.items():
        command = getattr(import_module(f"outrider.cli.{name}"), name) if name == chosen else lambda: None
        app.command(name, cls=_Command, help=summary)(_with_option_groups(command, completed))

    cache = typer.Typer(
        no_args_is_help=True, rich_markup_mode=None, help="Show or remove packed weights and what --remember has kept."
    )
    if chosen == "cache":
        from outrider.cli.cache import clear_cache, list_cache

        cache.command("list")(list_cache)
        cache.command("clear")(clear_cache)
    app.add_typer(cache, name="cache")
    return app


def _with_option_groups(command: Callable[..., None], completed: CommandLine | None) -> Callable[..., None]:
    """The command as typer must see it: a parameter whose type is a dataclass stands for all of its fields."""
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            groups[name] = group
            flat += inspect.signature(group).parameters.values()
        else:
            flat.append(parameter)
    for parameter in flat:
        if completed and (completer := completed.completer(parameter.name)):
            get_args(parameter.annotation)[1].autocompletion = completer

    @wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    return run


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        try:
            print(f"outrider {metadata.version('outrider')}")
        except metadata.PackageNotFoundError:
            print("outrider (not installed: running from its source)")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Speculative decoding for language models: the same text, much sooner."""


def _fail(message: str, status: int) -> NoReturn:
    note(f"Error: {message}")
    sys.exit(status)
