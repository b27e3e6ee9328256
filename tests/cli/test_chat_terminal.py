"""`outrider chat` with a keyboard."""

import json
import signal
import sys
from pathlib import Path

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from servers import END, write_reciter
from systems import is_private, needs_links

from outrider.cli import chat as command
from outrider.cli.terminal import editor, saved, session
from outrider.cli.terminal.conversation import Conversation
from outrider.engine.engine import Engine
from outrider.errors import InputError

ENTER, TAB, CTRL_C = "\r", "\t", "\x03"
HI, HELLO = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Héllo"}


@pytest.fixture
def chat(outrider, model, monkeypatch, tmp_path):
    """Types lines. The outcome also has each request's messages, as `asked`, and the `requests` themselves."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(editor, "create_output", lambda **_: DummyOutput())
    keyboard = type("Keyboard", (), {"isatty": lambda self: True})()
    monkeypatch.setattr(command, "sys", type(sys)("sys"))
    command.sys.stdin = keyboard
    start = session.start

    def run(*lines, model=model, options=("--max-tokens", 6)):
        asked, requests = [], []

        def recorded(driver, request):
            [turn] = start(driver, request)
            asked.append([message["content"] for message in request.messages])
            requests.append(turn.request)
            return [turn]

        monkeypatch.setattr(session, "start", recorded)
        with create_pipe_input() as keys, create_app_session(keys, DummyOutput()):
            keys.send_text(ENTER.join([*lines, "\x04"]))
            outcome = outrider("chat", model, "--threads", 1, "--precision", "float32", "--seed", 0, *options)
        assert outcome.status == 0, outcome.err
        outcome.asked, outcome.requests = asked, requests
        return outcome

    return run


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    script = ["<go>", "<think>", "Hmm.", "</think>", "Yes.", END]
    template = "{{ messages[-1].content }}{% if enable_thinking is false %}</think>{% endif %}"
    return write_reciter(tmp_path_factory.mktemp("thinker"), [script], script, template)


def test_a_paste_and_a_continued_line_are_each_one_message(chat):
    typed = "\x1b[200~/one\r\n\r\n\ttwo\x1b[201~", "a\\", "b\x1b\rc", "/usr/bin", " /clear", f"no{CTRL_C}yes"
    outcome = chat(*typed, "/nothing", "/clear all", "", "/exit", "unread")
    assert [asked[-1] for asked in outcome.asked] == ["/one\n\n\ttwo", "a\nb\nc", "/usr/bin", " /clear", "yes"]
    assert "no command /nothing" in outcome.err


@pytest.mark.heavy
def test_the_answers_are_those_of_a_piped_chat(chat, outrider, model, monkeypatch):
    options = "--max-tokens", 6, "--system", "Be brief."
    typed = chat("Hi", "Ho", "/help", "/clear", "Hi", options=options)
    monkeypatch.setattr(command, "sys", sys)
    piped = outrider("chat", model, "--precision", "float32", "--seed", 0, *options, stdin=b"Hi\nHo\n/clear\nHi\n")
    assert typed.out == piped.out != ""
    assert "/save FILE" in typed.err


@pytest.mark.heavy
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_keeps_what_was_said_and_one_press_keeps_the_cache_too(chat, monkeypatch, presses):
    step, passes = Engine._step, iter(range(1000))

    def interrupted(engine):
        for _ in range(presses if next(passes) == 6 else 0):
            signal.raise_signal(signal.SIGINT)
        step(engine)

    monkeypatch.setattr(Engine, "_step", interrupted)
    outcome = chat("one two three", "Hi", options=("--max-tokens", 12, "--drafter", "none", "--ignore-eos"))
    stopped, following = outcome.requests
    assert (stopped.result, bool(following.result)) == (None, True)
    assert outcome.err.count("(stopped)") == 1
    assert len(outcome.asked[1]) == 3 and outcome.out.startswith(outcome.asked[1][1] + "\n")
    assert (following.stats.cached_tokens > 0) == (presses == 1)


@pytest.mark.heavy
def test_history_reaches_the_disk_only_under_remember_and_is_cleared_with_the_cache(chat, outrider, packed_weights):
    def holders():
        return [path for path in packed_weights.rglob("*") if path.is_file() and b"secret" in path.read_bytes()]

    chat("secret")
    assert not holders()
    remember = "--max-tokens", 2, "--remember"
    chat("secret\\", "two", options=remember)
    assert len(holders()) == 1 and is_private(*holders())
    history = editor._PrivateHistory(holders()[0])
    assert list(history.load_history_strings()) == ["secret\ntwo"]
    outrider("cache", "clear")
    assert not holders()


def test_history_is_bounded_and_keeps_the_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(editor, "_HISTORY_BYTES", 1000)
    history = editor._PrivateHistory(tmp_path / "history")
    for number in range(100):
        history.store_string(f"{number}\n# more")
    kept = list(history.load_history_strings())
    assert 5 < len(kept) < 25
    assert kept == [f"{99 - back}\n# more" for back in range(len(kept))]


def test_tab_completes_commands_choices_and_paths(chat, thinker):
    Path("my chats").mkdir()
    Path("my chats/old.json").write_text(json.dumps([HI, HELLO]))
    outcome = chat(f"/lo{TAB}my{TAB}o{TAB}", f"/th{TAB}of{TAB}", model=thinker)
    assert f"Loaded 2 messages from {Path('my chats/old.json')}" in outcome.err
    assert "Thinking is off" in outcome.err


@pytest.mark.heavy
def test_thinking_is_switched_shown_apart_and_saved_apart(chat, thinker):
    outcome = chat("<go>", "/think off", "<go>", "/think on", "<go>", "/save a.json", model=thinker)
    thought = "<think>\nHmm.\n</think>\n\nYes.\n"
    assert outcome.out == f"{thought}Yes.\n{thought}"
    assert saved.read(Path("a.json"))[1] == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hmm."}
    assert "no switch for thinking" in chat("/think off").err


def test_every_answer_obeys_the_schema(chat):
    Path("schema.json").write_text('{"enum": ["**a**", "b"]}')
    outcome = chat("Hi", "Ho", options=("--json-schema", "schema.json"))
    assert [json.loads(line) in ("**a**", "b") for line in outcome.out.splitlines()] == [True, True]


@pytest.mark.heavy
def test_a_loaded_chat_goes_on_as_the_saved_one_would_have(chat):
    whole = chat("Hi", "/save 'a b.json'", "Ho", options=("--max-tokens", 6, "--system", "Be brief."))
    assert chat("/load a b.json", "Ho").asked == whole.asked[1:]
    assert json.loads(Path("a b.json").read_text())["version"] == 1
    assert is_private(Path("a b.json"))


@pytest.mark.heavy
@needs_links
def test_nothing_is_replaced_unasked_but_an_earlier_state_of_the_same_chat(chat):
    Path("notes").write_text("mine")
    Path("link").symlink_to("kept")
    chat("Hi", "/save notes", "", "/save link", "Ho", "/save", "/clear", "Ha", "/save link", "n", "/save .")
    assert Path("notes").read_text() == "mine"
    assert Path("link").is_symlink() and len(saved.read(Path("kept"))) == 4
    outcome = chat("Hi", "/load kept", "n", "/save notes", "y", "/save absent/a", "/load absent")
    assert len(saved.read(Path("notes"))) == 2
    assert "Cannot write absent/a" in outcome.err and "absent does not exist" in outcome.err


def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "chat").write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(InputError, match="No space"):
        saved.write(tmp_path / "chat", b"new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    "data",
    [
        json.dumps([HI, HELLO], indent=1, ensure_ascii=False).replace("\n", "\r\n").encode("utf-16"),
        f"{json.dumps(HI)}\n\n{json.dumps(HELLO)}\n".encode("utf-8-sig"),
        json.dumps({"format": "outrider-chat", "version": "1", "messages": [HI, HELLO]}).encode(),
        json.dumps({"model": "m", "messages": [HI, HELLO | {"tool_calls": None}]}).encode(),
        json.dumps([{"role": "User", "content": [{"type": "text", "text": "Hi"}]}, HELLO]).encode(),
    ],
)
def test_messages_load_as_people_save_them(tmp_path, data):
    (tmp_path / "chat").write_bytes(data)
    assert saved.read(tmp_path / "chat") == [HI, HELLO]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"format": "outrider-chat", "version": 2, "messages": [HI]}, "Update outrider"),
        ([{"messages": [HI]}] * 2, "more than one conversation"),
        ([HI, {"content": "Hi"}], 'message 2 has no "role"'),
        ([], "holds no messages"),
        ({"messages": []}, "empty list"),
    ],
)
def test_a_file_that_is_no_conversation_is_refused(tmp_path, document, cause):
    (tmp_path / "chat").write_text(json.dumps(document))
    with pytest.raises(InputError, match=cause):
        saved.read(tmp_path / "chat")


@pytest.mark.heavy
def test_a_full_context_drops_old_turns_in_large_steps_and_all_is_still_saved(chat):
    questions = [f"Q{number}" for number in range(24)]
    options = "--max-tokens", 4, "--ignore-eos", "--system", "Be brief.", "--max-context", 400
    outcome = chat(*questions[:20], "!" * 500, *questions[20:], "/save all.json", options=options)
    assert [(asked[0], asked[-1]) for asked in outcome.asked] == [("Be brief.", each) for each in questions]
    assert all(len(request.result.token_ids) == 4 for request in outcome.requests)
    drops = outcome.err.count("no longer sees")
    assert 1 <= drops <= 4
    assert sum(r.stats.cached_tokens < r.prompt_length / 2 for r in outcome.requests[3:]) <= drops
    assert "the context holds 400 tokens" in outcome.err
    assert [m["content"] for m in saved.read(Path("all.json")) if m["role"] == "user"] == questions


@pytest.mark.parametrize(
    ("sizes", "question", "kept"),
    [([20] * 4, 10, 4), ([20] * 5, 10, 2), ([20, 70], 10, 1), ([20, 90], 10, 0), ([20], 120, 0), ([], 120, 0)],
)
def test_turns_go_whole_and_the_last_stays_if_it_can(sizes, question, kept):
    roles = "user", "assistant", "tool", "assistant"
    turns = [{"role": role, "size": size / 4} for size in sizes for role in roles]
    conversation, asked = Conversation([{"role": "system", "size": 10}, *turns]), {"role": "user", "size": question}
    assert conversation.make_room(asked, lambda messages: sum(m["size"] for m in messages), 100) == len(sizes) - kept
    assert [message["role"] for message in conversation.seen_with(asked)] == ["system", *roles * kept, "user"]
