"""`generate --prompts`: ids, a line's own settings, and the file of `--output`."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from systems import is_private, needs_links

from outrider.cli.answers_file import locked

LINES = [{"id": name, "prompt": f"Say {n}"} for n, name in enumerate(["a", 2**70, {"k": [1.5]}, None])]
LINES += [{"prompt": "Twice"}] * 2
FAILING = {"id": "x", "prompt": "Hi", "params": {"min_tokens": 1, "stop_token_ids": list(range(320))}}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(generate, prompts, out):
    options = "--temperature", 1, "--seed", 3, "--drafter", "none", "--threads", 1, "--output", out
    return lambda *more, lines=LINES: generate("--prompts", prompts(*lines), *options, *more)


@pytest.fixture
def no_weights(monkeypatch):
    return lambda: monkeypatch.delattr("outrider.cli.prompting.load")


def answers(path):
    return [json.loads(line) | {"stats": None} for line in path.read_bytes().splitlines()]


@pytest.mark.heavy
def test_the_file_holds_what_json_prints_with_each_id_as_given(batch, generate, prompts, out):
    outcome = batch("--concurrency", 3)
    assert (outcome.status, outcome.out) == (0, "")
    printed = generate("--prompts", prompts(*LINES), "--json", "--temperature", 1, "--seed", 3).objects
    assert [line.get("id", "none") for line in printed] == [line.get("id", "none") for line in LINES]
    assert [line | {"fingerprint": 0} for line in answers(out)] == [
        line | {"stats": None, "fingerprint": 0} for line in printed
    ]
    assert not list(out.parent.glob(".*"))


@pytest.mark.heavy
def test_a_run_that_was_stopped_anywhere_goes_on_with_the_same_bits(batch, out):
    batch()
    whole, expected = out.read_bytes(), answers(out)
    second = whole.index(b"\n") + 1
    stops = [whole[:end] for end in (0, 5, second - 1, second, second + 30, second + 300, -2)]
    for kept in (*stops, whole[: second + 3] + bytes(999)):
        out.write_bytes(kept)
        assert batch("--concurrency", 2).status == 0
        assert answers(out) == expected
        assert out.read_bytes().startswith(kept[: kept.rfind(b"\n") + 1])  # Timings would differ in a second answer.


def test_a_finished_batch_loads_no_weights(batch, out, no_weights):
    batch()
    whole = out.read_bytes()
    no_weights()
    outcome = batch()
    assert (outcome.status, out.read_bytes()) == (0, whole)
    assert "has 6 of the 6 answers" in outcome.err


@pytest.mark.heavy
def test_deleted_answers_and_new_prompts_end_in_input_order(batch, out):
    batch()
    expected, lines = answers(out), out.read_bytes().splitlines(keepends=True)
    out.write_bytes(b"".join([lines[0], *lines[2:5]]))
    out.chmod(0o600)
    assert "in 3 answers" in batch(lines=[{"id": "new", "prompt": "Hi"}, *LINES]).err
    assert (answers(out)[0]["id"], answers(out)[1:]) == ("new", expected)
    assert is_private(out)


def test_other_prompts_or_options_are_refused_and_the_file_kept(batch, out):
    batch()
    out.write_bytes(torn := out.read_bytes()[:-9])
    for change in ({"prompt": "Other"}, {"id": 0}, {"params": {"seed": 1}}):
        batch(lines=[LINES[0], LINES[1] | change, *LINES[2:]]).assert_refused("line 2", "changed or removed")
    batch(lines=LINES[:2]).assert_refused("line 3", "as do 2 more")
    for options in (["--seed", 4], ["--system", "Be brief."], ["--precision", "float32"]):
        batch(*options).assert_refused("line 1", "Repeat the command as it was")
    assert out.read_bytes() == torn


@pytest.mark.parametrize(
    "data", [b"notes", b'{"prompt": "a"}\n', b'{"text": "a', bytes(9), b'{"fingerprint": "ab"}\n', b"x" * 999]
)
def test_an_unrelated_file_is_left_alone(batch, out, data):
    out.write_bytes(data)
    batch().assert_refused("line 1", "not an answer")
    assert out.read_bytes() == data


@needs_links
def test_a_second_run_on_the_same_file_is_refused(batch, out):
    (link := out.with_name("link")).symlink_to(out)
    with locked(link):
        batch().assert_refused("Another run")
    assert not out.exists()


def test_an_output_that_cannot_be_resumed_is_refused(batch, generate, out):
    for path, cause in ((out.parent, "ordinary file"), ("-", "ordinary file"), (out / "a", "does not exist")):
        batch("--output", path).assert_refused(cause)
    generate("Hi", "--output", out).assert_refused("--prompts")


@pytest.mark.heavy
def test_a_full_disk_ends_the_run_and_costs_only_the_torn_line(batch, out, monkeypatch):
    def opened(path, mode="r", *more, **options):
        if path == out and mode == "ab" and out.stat().st_size:
            with original(path, mode) as file:
                file.write(b'{"fingerprint": "1-')
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(path, mode, *more, **options)

    original = Path.open
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", opened)
        patch.setattr("sys.stdout", sys.stdout)  # which the failure replaces
        outcome = batch()
    assert outcome.status == 1 and "No space left" in outcome.err and "repeat the command" in outcome.err
    assert "has 1 of the 6" in batch().err
    assert len(answers(out)) == 6


@pytest.mark.heavy
def test_a_line_that_fails_holds_up_no_other_and_is_tried_again(batch, generate, prompts, out):
    for _ in range(2):
        batch("--concurrency", 2, lines=[LINES[0], FAILING, LINES[1]]).assert_refused("1 of the lines", "line 2")
        assert [(line["id"], "error" in line) for line in answers(out)] == [("a", False), ("x", True), (2**70, False)]
    assert "has 2 of the 3" in batch(lines=[LINES[0], FAILING | {"params": {}}, LINES[1]]).err
    assert ["text" in line for line in answers(out)] == [True] * 3
    generate("--prompts", prompts(FAILING, LINES[0])).assert_refused("line 1", "every token is banned")


@pytest.mark.heavy
def test_a_lines_params_override_the_options_for_that_line_alone(generate, prompts, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"name": "n", "schema": {"const": [1]}}', "utf-16")
    own = [{"json_schema": {"const": 7}, "max_tokens": 6.0, "seed": None}, None]
    options = "--json-schema", schema, "--json", "--max-tokens", 50
    lines = generate("--prompts", prompts(*({"prompt": "Hi", "params": p} for p in own)), *options).objects
    assert [json.loads(line["text"]) for line in lines] == [7, [1]]
    path = prompts({"prompt": "Hi", "params": {"logit_bias": {"7": 100}, "max_tokens": 2}})
    assert generate("--prompts", path, "--json").objects[0]["token_ids"] == [7, 7]


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"temprature": 1}, "no setting 'temprature'"),
        ({"top_p": 2}, "top_p must be"),
        ({"logit_bias": {"320": 1}}, "0 to 319"),
        ({"json_schema": {"type": "text"}}, "schema cannot be used"),
        ({"json_schema": {"title": "Emma", "author": "Austen"}}, "any answer: 'author' is not a keyword"),
        ([1], "must be an object"),
    ],
)
def test_bad_params_are_found_by_line_before_the_weights_or_the_file(batch, out, no_weights, params, cause):
    no_weights()
    batch(lines=[LINES[0], {"prompt": "Hi", "params": params}]).assert_refused("line 2", cause)
    assert not out.exists()


@pytest.mark.parametrize(("text", "cause"), [("{\n,", "line 2: not valid JSON"), ("[]", "a schema is an object")])
def test_a_bad_schema_file_is_explained(generate, tmp_path, text, cause):
    (tmp_path / "schema.json").write_text(text)
    generate("Hi", "--json-schema", tmp_path / "schema.json").assert_refused("schema.json", cause)


@pytest.mark.heavy
def test_the_user_is_told_of_json_that_ran_out_of_tokens(generate, prompts):
    params = {"json_schema": {"type": "string", "minLength": 3, "pattern": "^a+$"}, "logit_bias": {"4": -100}}
    path = prompts(*({"prompt": "Hi", "max_tokens": most, "params": params} for most in (2, 12, 12)))
    outcome = generate("--prompts", path, "--json", "--temperature", 0)
    assert [line["finish_reason"] for line in outcome.objects] == ["length"] * 3
    assert "the answer for line 1 ran out of tokens, so the JSON is incomplete" in outcome.err
    assert "2 answers, the first for line 2, ran out of tokens, so the JSON was closed early" in outcome.err


@pytest.mark.heavy
def test_a_batch_with_a_schema_that_is_killed_ends_whole(model):
    script = Path(__file__).parents[2] / "benchmarks/killed_batch.py"
    subprocess.run(
        [sys.executable, script, "--model", model, "--lines=40", "--kills=1", "--max-tokens=64", "--threads=1"],
        check=True,
    )


@pytest.mark.heavy
def test_a_terminal_gets_a_bar_that_counts_earlier_answers(batch, monkeypatch):
    batch(lines=LINES[:2])
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    shown = batch().err
    assert "2/6" in shown and "6/6" in shown
