import json
import os
import re
import sys
from dataclasses import fields

import pytest
from tokenizers import Tokenizer

from outrider import LLM, SamplingParams
from outrider.cli.prompting import lone_prompt
from outrider.engine.config import EngineConfig
from outrider.engine.loading import load, resolve


def token(model, text):
    [only] = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids
    return only


def test_json_has_exactly_the_documented_keys(generate):
    [line] = generate("Hi", "--json").objects
    assert list(line) == ["text", "token_ids", "logprobs", "finish_reason", "prompt_tokens", "stats"]
    assert list(line["stats"]) == ["rounds", "drafted", "accepted", "prefill_seconds", "decode_seconds"]
    assert (len(line["token_ids"]), len(line["logprobs"]), line["finish_reason"]) == (8, 8, "length")


@pytest.mark.heavy
def test_text_goes_to_standard_output_and_one_summary_line_to_standard_error(generate):
    outcome = generate("Hi", "--drafter", "ngram")
    assert outcome.out == generate("Hi", "--json").objects[0]["text"] + "\n"
    assert re.fullmatch(r"8 tokens, [\d.]+ tokens/s, [\d.]+ a round, int8, drafter ngram\n", outcome.err)


def test_a_single_token_has_no_speed(generate):
    assert generate("Hi", "--max-tokens", 1, "--drafter", "none").err == "1 token, int8, drafter none\n"


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["targets/llama", "drafters/eagle3-speculators", "drafters/eagle3-original"])
def test_the_goldens_are_reproduced(outrider, prompts, fixtures, name):
    folder = fixtures / name
    golden = json.loads((folder / "golden.json").read_text())
    for case in golden["cases"]:
        options = ["--model", folder / golden.get("target", "target"), "--precision", "float32", "--json", "--trace"]
        if "rounds" in case:
            options += ["--drafter", folder / "drafter", "--draft-tokens", case["draft_tokens"]]
        [line] = outrider("generate", "--prompts", prompts(case), "--temperature", 0, *options).objects
        assert (line["token_ids"], line["text"]) == (case["output_ids"], None)
        if "rounds" in case:
            assert line["trace"][: len(case["rounds"])] == case["rounds"]
        else:
            assert line["logprobs"] == pytest.approx(case["logprobs"], abs=1e-3)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        ([], [{"role": "user", "content": "Hi"}]),
        (["--raw"], "Hi"),
        (["--system", "Be brief."], [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]),
    ],
)
def test_the_prompt_is_wrapped_as_asked(generate, model, options, prompt):
    [expected] = LLM(model).generate([prompt], SamplingParams(max_tokens=8))
    assert generate("Hi", "--json", *options).objects[0]["logprobs"] == expected.logprobs


def test_every_sampling_option_reaches_the_engine(generate, model):
    values = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "seed": 3, "max_tokens": 60}
    values |= {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": -1.5, "top_logprobs": 2}
    [expected] = LLM(model).generate(["Hi"], SamplingParams(**values, logit_bias={70: 4, 71: -1.5}, ignore_eos=True))
    options = [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]
    options += ["--logit-bias", "70=4", "--logit-bias", "71=-1.5", "--ignore-eos"]
    [line] = generate("Hi", "--raw", "--json", *options).objects
    assert line["token_ids"] == expected.token_ids
    assert line["top_logprobs"] == [{str(key): value for key, value in top.items()} for top in expected.top_logprobs]


@pytest.mark.heavy
def test_the_options_that_end_an_answer(generate, model):
    def ending(favourite, *options):
        [line] = generate("Hi", "--json", "--logit-bias", f"{favourite}=100", *options).objects
        return len(line["token_ids"]), line["finish_reason"]

    one, end = token(model, " one"), token(model, "<|im_end|>")
    assert ending(one, "--stop", "never", "--stop", "one one") == (2, "stop")
    assert ending(one, "--stop-token", one) == ending(end) == (1, "stop")
    assert ending(end, "--min-tokens", 3) == (4, "stop")
    assert ending(end, "--ignore-eos") == (8, "length")


@pytest.mark.heavy
@pytest.mark.parametrize("data", [b"Hi\n", b"\xef\xbb\xbfHi\r\n", "Hi".encode("utf-16")])
def test_a_piped_prompt_is_the_same_as_an_argument(generate, data):
    assert generate("--json", stdin=data).objects[0]["logprobs"] == generate("Hi", "--json").objects[0]["logprobs"]


@pytest.mark.heavy
def test_a_model_without_a_template_gets_raw_text_and_a_notice(generate, model, edit_json):
    raw = generate("Hi", "--raw", "--json").objects[0]
    edit_json(model / "tokenizer_config.json", chat_template=None)
    outcome = generate("Hi", "--json")
    assert outcome.objects[0]["logprobs"] == raw["logprobs"]
    assert "no chat template" in outcome.err


def test_a_model_without_a_tokenizer_prints_ids(generate, model, prompts):
    (model / "tokenizer.json").unlink()
    path = prompts({"prompt_ids": [5], "max_tokens": 3}, {"prompt_ids": [6], "max_tokens": 1})
    assert generate("--prompts", path, "--logit-bias", "7=100").out == "7 7 7\n7\n"


@pytest.mark.heavy
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_prompts_file_may_have_any_mark_line_end_and_blank_lines(generate, tmp_path, encoding):
    text = '{"prompt": "Hé"}\r\n\r\n{"turns": ["Hé", "x"]}\r\n{"messages": [{"role": "user", "content": "Hé"}]}\r\n\r\n'
    (tmp_path / "file").write_bytes(text.encode(encoding))
    lines = generate("--prompts", tmp_path / "file", "--json").objects
    assert [line["logprobs"] for line in lines] == [generate("Hé", "--json").objects[0]["logprobs"]] * 3


@pytest.mark.heavy
def test_concurrent_answers_are_the_same_and_in_input_order(generate, prompts):
    lengths = [90, *[1, 3, 2] * 20]
    path = prompts(*({"prompt_ids": [index + 3], "max_tokens": length} for index, length in enumerate(lengths)))
    one, many = (generate("--prompts", path, "--json", "--ignore-eos", "--concurrency", n).objects for n in (1, 3))
    assert [len(line["token_ids"]) for line in many] == lengths
    assert [line["logprobs"] for line in many] == [line["logprobs"] for line in one]


def test_requests_are_made_only_as_places_come_free(model):
    driver, made = load(resolve(EngineConfig(model, "none", concurrency=2))), []

    def requests():
        for index in range(1000):
            made.append(index)
            yield driver.request([5], SamplingParams(max_tokens=1 if index else 200, ignore_eos=True))

    next(piece for _, piece in driver.generate(requests()) if piece.result)
    assert 2 < len(made) < 50


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("terminal", "no_color", "marked"),
    [(True, "", "\x1b[32m one\x1b[0m"), (True, "1", "[ one]"), (False, "", "[ one]")],
)
def test_accepted_drafts_are_marked(generate, model, monkeypatch, terminal, no_color, marked):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    options = ["Hi", "--logit-bias", f"{token(model, ' one')}=100", "--draft-tokens", 2]
    out = generate(*options, "--show-drafts").out
    assert out.count(marked) == generate(*options, "--json").objects[0]["stats"]["accepted"] > 0
    assert out.replace(marked, " one") == " one" * 8 + "\n"


@pytest.mark.heavy
def test_escapes_from_the_model_reach_a_file_but_not_a_terminal(generate, model, monkeypatch):
    options = ["Hi", "--max-tokens", 2, "--logit-bias", f"{token(model, chr(27))}=100"]
    assert generate(*options).out == "\x1b\x1b\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert generate(*options).out == "\\x1b\\x1b\n"


def test_warnings_show_on_standard_error(generate, packed_weights):
    packed_weights.write_text("a file, where a folder should be")
    outcome = generate("Hi", "--json")
    assert len(outcome.objects) == 1
    assert outcome.err.count("Warning: Cannot keep packed weights") == 1


@pytest.mark.heavy
def test_piped_text_goes_before_the_prompt_argument(generate):
    joined = generate("Summarise.", "--json", "--temperature=0", stdin="A text.\r\n".encode("utf-16")).objects[0]
    typed = generate("A text.\n\nSummarise.", "--json", "--temperature=0").objects[0]
    assert (joined["prompt_tokens"], joined["logprobs"]) == (typed["prompt_tokens"], typed["logprobs"])


@pytest.mark.parametrize(
    ("written", "closed", "prompt"), [(b"A\n", True, "A\n\nB"), (b"", True, "B"), (b"", False, "B")]
)
def test_a_pipe_is_read_unless_it_stays_idle(monkeypatch, capsys, written, closed, prompt):
    monkeypatch.setattr("outrider.cli.prompting._PIPE_SECONDS", 0.01)
    reader, writer = os.pipe()
    with os.fdopen(reader) as source, os.fdopen(writer, "wb", buffering=0) as sink:
        monkeypatch.setattr("sys.stdin", source)
        sink.write(written)
        if closed:
            sink.close()
        assert lone_prompt("B").prompt == prompt
    assert ("left unread" in capsys.readouterr().err) != closed


def test_the_file_of_a_shell_loop_is_left_to_the_loop(monkeypatch, tmp_path):
    (tmp_path / "questions").write_bytes(b"One\nTwo\n")
    with (tmp_path / "questions").open() as source:
        monkeypatch.setattr("sys.stdin", source)
        assert lone_prompt(os.read(source.fileno(), 4).decode()).prompt == "One\n"
        assert source.read() == "Two\n"


def test_settings_in_a_prompts_line_are_warned_of_once(generate, prompts):
    names = {field.name for field in fields(SamplingParams)} - {"max_tokens"}
    lines = {"prompt": "A", "id": 1, "seed": None}, *[{"prompt": "B", "max_tokens": 2} | dict.fromkeys(names, 1)] * 2
    [warning] = re.findall("Warning: .*", generate("--prompts", prompts(*lines)).err)
    assert set(re.findall(r"(\w+) \(line 2\)", warning)) == names
    assert "line 1" not in warning
