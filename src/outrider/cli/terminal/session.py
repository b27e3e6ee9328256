"""The loop of questions, answers and commands."""

import math
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from outrider.chat.prompt import render
from outrider.chat.protocol import ChatRequest, Json, Reasoning, Text
from outrider.chat.replies import chat_request
from outrider.chat.turn import Turn, start
from outrider.cli.interrupts import deferring_interrupt
from outrider.cli.output import Summary, note
from outrider.cli.prefill import showing_prefill
from outrider.cli.terminal import saved
from outrider.cli.terminal.conversation import Conversation, room_for_answer
from outrider.cli.terminal.editor import Editor
from outrider.cli.terminal.views import View, open_view
from outrider.engine.driver import Driver
from outrider.engine.prompts import PromptTooLong
from outrider.engine.sampling import SamplingParams
from outrider.errors import InputError
from outrider.text.terminal import counted

_COMMAND = re.compile(r"(/[A-Za-z?]+)(?:[ \t]+(.*))?")  # so not /usr/bin, a comment, or several lines
_ALIASES = {"/quit": "/exit", "/bye": "/exit", "/?": "/help"}
_THINKING: dict[str, bool | str] = {"on": True, "off": False, "low": "low", "medium": "medium", "high": "high"}
_KEYS = {
    "Enter": "Send. After a space, a /command is only text",
    "Alt-Enter, \\ Enter": "Start another line. Pasted lines stay together",
    "Up, Down, Ctrl-R": "Recall or search earlier messages",
    "Tab": "Complete a command or a path",
    "Ctrl-C": "Stop the answer, or discard what is typed",
}


class _Command(NamedTuple):
    takes: str
    summary: str
    run: Callable[[str], None]


class Session:
    def __init__(self, driver: Driver, params: SamplingParams, opening: Sequence[Json], *, show_drafts: bool) -> None:
        self._driver = driver
        self._show_drafts = show_drafts
        self._params = params
        self._thinking: bool | str | None = None  # as the template has it
        self._opening = opening
        self._conversation = Conversation(opening)
        self._file: Path | None = None  # that it was last saved to or loaded from
        self._unsaved = self._leaving = False
        self._commands = {
            "/save": _Command("FILE", "Save, by default to the last file or a new one", self._save),
            "/load": _Command("FILE", "Open a saved chat, or OpenAI's messages", self._load),
            "/think": _Command("|".join(_THINKING), "Switch thinking, or set its effort", self._think),
            "/clear": _Command("", "Start afresh", self._clear),
            "/help": _Command("", "Show this", self._help),
            "/exit": _Command("", "Leave, as Ctrl-D does", self._exit),
        }
        takes = {name: command.takes for name, command in self._commands.items()}
        self._editor = Editor(takes, remember=driver.config.remember)

    def run(self) -> None:
        note(f"{self._driver.name}, {self._driver.precision}, drafter {self._driver.drafter_name}")
        note("/help lists the commands and keys. Ctrl-C stops an answer, Ctrl-D leaves.")
        for text in self._editor.messages():
            try:
                if command := _COMMAND.fullmatch(text.rstrip()):
                    self._obey(command[1].lower(), command[2] or "")
                elif text.strip():
                    with self._editor.keeping_keys():
                        self._ask({"role": "user", "content": text})
            except InputError as error:
                note(str(error))
            except KeyboardInterrupt:
                note("(stopped)")
            if self._leaving:
                return

    def _ask(self, question: Json) -> None:
        driver, conversation = self._driver, self._conversation
        context = driver.prompts.longest
        # A question that can never fit must cost no turns.
        driver.prompts.check_length(self._length([*conversation.system, question]))
        room = room_for_answer(context, driver.defaults.complete(self._params).max_tokens)
        if dropped := conversation.make_room(question, self._length_if_known, context - room):
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            note(f"The context of {context:,} tokens is nearly full, so the model no longer sees the oldest {turns}.")
            note("/save still saves all of them.")
        [turn] = start(driver, self._request(conversation.seen_with(question), self._thinking))
        summary, parts = Summary(driver), list[Text | Reasoning]()
        try:
            with deferring_interrupt() as interrupted, closing(self._view()) as view:
                self._stream(turn, view, parts, interrupted)
        finally:
            answer, thought = ("".join(p.text for p in parts if isinstance(p, kind)) for kind in (Text, Reasoning))
            if answer:
                reasoning = {"reasoning_content": thought} if thought else {}
                conversation.turns += [question, {"role": "assistant", "content": answer, **reasoning}]
                self._unsaved = True
        if not (result := turn.request.result):
            return note("(stopped)")
        summary.add(result)
        note(f"({summary})")
        if result.finish_reason == "length":
            full = len(turn.request.tokens) >= context
            note(f"The answer was cut short by {'the end of the context' if full else '--max-tokens'}.")
        return None

    def _stream(self, turn: Turn, view: View, parts: list[Text | Reasoning], interrupted: Callable[[], bool]) -> None:
        driver, request = self._driver, turn.request

        def run_round() -> None:
            driver.run_until(lambda: bool(request.pieces) or request.done or interrupted())

        driver.submit(request)
        try:
            with showing_prefill(driver):
                run_round()
            while request.pieces:
                piece = request.pieces.popleft()
                for event in turn.feed(piece):
                    if isinstance(event, Text | Reasoning):
                        parts.append(event)
                        view.add(event, piece.drafted)
                if not request.pieces:
                    view.refresh()
                    run_round()
        finally:
            driver.abort(request)
        if request.error:
            raise request.error

    def _request(self, messages: Sequence[Json], thinking: bool | str | None) -> ChatRequest:
        return chat_request(messages, self._params, reasoning=thinking)

    def _view(self) -> View:
        return open_view(show_drafts=self._show_drafts, verbatim=self._params.json_schema is not None)

    def _length(self, messages: list[Json]) -> int:
        reader = self._driver.prompts
        tokenizer = reader.tokenizer_for(len(messages[-1]["content"]))
        return len(render(tokenizer, self._request(messages, self._thinking)).tokens(reader))

    def _length_if_known(self, messages: list[Json]) -> float:
        try:
            return self._length(messages)
        except PromptTooLong:
            return math.inf

    def _obey(self, name: str, argument: str) -> None:
        if not (command := self._commands.get(_ALIASES.get(name, name))):
            raise InputError(
                f"There is no command {name}; /help lists them. To send it as a message, put a space first."
            )
        if argument and not command.takes:
            raise InputError(f"{name} takes nothing after it. To send this as a message, put a space first.")
        command.run(argument)

    def _save(self, name: str) -> None:
        if not self._conversation.turns:
            raise InputError("There is nothing to save yet.")
        path = _path(name) if name else self._file or Path(time.strftime("chat-%Y%m%d-%H%M%S.json"))
        messages = self._conversation.messages
        if os.path.exists(path):  # noqa: PTH110  (Path.exists raises on a long name)
            if not path.is_file():
                raise InputError(f"{path} is not a plain file. Name one, such as chat.json.")
            if not (saved.is_outgrown(path, messages) or self._editor.confirms(f"{path} exists. Replace it?")):
                return note("Nothing was saved.")
        saved.write(path, saved.encoded(self._driver.name, messages))
        self._file, self._unsaved = path, False
        return note(f"Saved {len(messages)} messages to {path}.")

    def _load(self, name: str) -> None:
        if not name:
            raise InputError("Name a file, as in /load chat.json.")
        messages = saved.read(path := _path(name))
        # Now, rather than at every later question, if the template refuses them.
        following = [*messages, {"role": "user", "content": "Hello"}]
        render(self._driver.prompts.tokenizer_for(0), self._request(following, self._thinking))
        if self._unsaved and not self._editor.confirms("This conversation is not saved. Leave it?"):
            return note("Nothing was loaded.")
        loaded = Conversation(messages)
        loaded.system = loaded.system or list(self._opening)
        self._conversation, self._file, self._unsaved = loaded, path, False
        note(f"Loaded {counted(len(messages), 'message')} from {path}. The last is:\n")
        with closing(self._view()) as view:
            view.add(Text(messages[-1]["content"]))
        return None

    def _think(self, setting: str) -> None:
        if (setting := setting.lower()) not in _THINKING:
            raise InputError(f"Say /think and one of {', '.join(_THINKING)}.")
        tokenizer, hello = self._driver.prompts.tokenizer_for(0), [{"role": "user", "content": "Hello"}]
        prompts = {render(tokenizer, self._request(hello, each)).text for each in _THINKING.values()}
        if len(prompts) == 1:
            raise InputError(f"The chat template of {self._driver.name} has no switch for thinking.")
        self._thinking = _THINKING[setting]
        has_efforts = len(prompts) > 2 or setting in ("on", "off")
        note(f"Thinking is {setting}." if has_efforts else "Thinking is on. This model has no levels of effort.")

    def _clear(self, _: str) -> None:
        self._conversation, self._file, self._unsaved = Conversation(self._opening), None, False
        note("The conversation is cleared.")

    def _help(self, _: str) -> None:
        commands = {f"{name} {command.takes}": command.summary for name, command in self._commands.items()}
        width = max(map(len, commands))
        note("\n\n".join("\n".join(f"{a:<{width}}  {b}" for a, b in rows.items()) for rows in (commands, _KEYS)))

    def _exit(self, _: str) -> None:
        self._leaving = True


def _path(name: str) -> Path:
    """Terminals put quotes around a file that is dropped on them."""
    name = name[1:-1] if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"" else name
    if name == "-" or "\0" in name:
        raise InputError(f"{name!r} names no file. Name one, such as chat.json.")
    return Path(os.path.expanduser(name))  # noqa: PTH111  (Path.expanduser raises for an unknown user)
