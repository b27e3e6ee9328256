import contextlib
import gzip
import io
import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from systems import needs_unix_files

from outrider.errors import InputError
from outrider.text import json_lines
from outrider.text.prompts import PromptFile, PromptLine, read_prompts

MESSAGES = [{"role": "user", "content": "Hi", "name": "Zoë"}]
OBJECTS = [
    {"prompt": "é 中 😀\u2028a\x85b\r\n", "max_tokens": 8, "other": [1]},
    {"turns": ["first", "second"], "category": "writing"},
    {"messages": MESSAGES},
    {"prompt_ids": [0, 504]},
]
LINES = [json.dumps(value, ensure_ascii=False) for value in OBJECTS]
PROMPTS = [OBJECTS[0]["prompt"], "first", MESSAGES, [0, 504]]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.jsonl"

    def read(data):
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return read_prompts(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_encoding_and_line_ending_reads_alike(read, encoding, mark, newline):
    text = mark + newline.join(["", *LINES[:2], " \t", *LINES[2:], ""])
    assert read(text.encode(encoding)) == [
        PromptLine(2, PROMPTS[0], 8, None),
        PromptLine(3, PROMPTS[1], None, "writing"),
        PromptLine(5, PROMPTS[2], None, None),
        PromptLine(6, PROMPTS[3], None, None),
    ]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(OBJECTS),
        json.dumps(OBJECTS, indent=2),
        "\n".join(json.dumps(value, indent=2) for value in OBJECTS),
        "".join(f"\ufeff{line}\n" for line in LINES) + "\x1a",
        ",\n".join(LINES),
    ],
    ids=["array", "pretty array", "pretty objects", "joined files", "commas"],
)
def test_other_layouts_of_the_same_objects_work(read, text):
    assert [line.prompt for line in read(text)] == PROMPTS


def test_an_exported_table_works(read):
    line = '{"prompt": "a", "messages": null, "max_tokens": 8.0, "category": 3}'
    assert read(line) == [PromptLine(1, "a", 8, "3")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Hello", "not valid JSON"),
        ('{"prompt": "a"', "not valid JSON"),
        ('{"prompt": "a', "not valid JSON"),
        ('"Hello"', "expected an object"),
        ('{"Prompt": "a"}', "no prompt among the keys .'Prompt'"),
        ('{"prompt": "a", "turns": ["b"]}', "prompt and turns"),
        ('{"prompt": "a", "prompt": "b"}', "twice"),
        ('{"prompt": ""}', "empty"),
        ('{"prompt": ["a"]}', "must be a string"),
        (r'{"prompt": "\ud83d"}', "surrogate"),
        ('{"turns": "ab"}', "turns must be a list"),
        ('{"turns": [1]}', "must be a string"),
        ('{"messages": [{"role": "user"}]}', "content"),
        ('{"prompt_ids": []}', "empty list"),
        *((f'{{"prompt_ids": [1, {bad}]}}', "prompt_ids") for bad in ("-1", "1.5", "true", '"1"', "1e30")),
        *((f'{{"prompt": "a", "max_tokens": {bad}}}', "max_tokens") for bad in ("0", "2.5", "true", '"8"', "NaN")),
        pytest.param('{"prompt_ids": [' + "9" * 5000 + "]}", "digits", id="long number"),
        pytest.param('{"prompt": "a", "b": ' + "[" * 64 + "]" * 64 + "}", "64 levels", id="deep"),
        pytest.param("[" * 100_000, "64 levels", id="very deep"),
    ],
)
def test_a_bad_line_is_named_by_its_number(read, line, cause):
    with pytest.raises(InputError, match=f"prompts.jsonl, line 3: .*{cause}"):
        read(f"{LINES[0]}\n\n{line}\n{LINES[1]}\n")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no prompts"),
        ("\ufeff \r\n", "no prompts"),
        ("[]", "no prompts"),
        ('[{"prompt": "a"}, {}]', r"line 1 \(item 2\)"),
        ('[{"prompt": "a"},', "ends inside its array"),
        ('[{"prompt": "a"}]\n{"prompt": "b"}', "line 2: there is more"),
        (gzip.compress(b'{"prompt": "a"}', mtime=0), "binary"),
        (bytes(64), "binary"),
        ('{"prompt": "a"}\r\n{"prompt": "café"}'.encode("cp1252"), "line 2: .*Save the file as UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16")[:-1], "not valid UTF-16"),
    ],
)
def test_an_unusable_file_is_explained(read, data, cause):
    with pytest.raises(InputError, match=cause):
        read(data)


@pytest.mark.parametrize(("name", "cause"), [("missing.jsonl", "does not exist"), (".", "is a folder")])
def test_a_path_that_is_no_file_is_explained(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        read_prompts(tmp_path / name)


def test_a_dash_reads_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(LINES[1].encode("utf-16"))))
    assert read_prompts(Path("-")) == [PromptLine(1, "first", None, "writing")]


@needs_unix_files
def test_a_pipe_works():
    reader, writer = os.pipe()
    os.write(writer, LINES[1].encode())
    os.close(writer)
    with os.fdopen(reader):
        assert read_prompts(Path(f"/dev/fd/{reader}")) == [PromptLine(1, "first", None, "writing")]


def test_input_past_the_size_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_BYTES", 10)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(LINES[1].encode())))
    with pytest.raises(InputError, match="larger than the limit"):
        read(LINES[1])
    with pytest.raises(InputError, match="larger than the limit"):
        read_prompts(Path("-"))


@settings(max_examples=150)
@given(start=st.integers(0, 220), length=st.integers(0, 20), damage=st.binary(max_size=4))
def test_a_damaged_file_raises_nothing_but_an_input_error(read, start, length, damage):
    data = "\n".join(LINES).encode()
    with contextlib.suppress(InputError):
        read(data[:start] + damage + data[start + length :])


def table(tmp_path, text, name="prompts.csv"):
    (tmp_path / name).write_bytes(text.encode())
    return list(PromptFile(tmp_path / name))


@pytest.mark.parametrize(
    "text",
    [
        'id,prompt,max_tokens,params.top_p\n007,"Say ""a"",\nb",8,0.5\n8,é,,',
        '\ufeffsep=;\r\nID;Prompt ;Max Tokens;params.top_p;\r\n007;"Say ""a"",\nb";8,0;0,5;\r\n;;;;\r\n8;é\r\n\x1a',
        'My prompts\t\n\nparams\tid\tprompt\n{"top_p": 0.5, "max_tokens": 8}\t007\t"Say ""a"",\nb"\n\t8\té\n',
        'id, prompt, max_tokens, params.top_p\n007, "Say ""a"",\nb", 8, .5\nid,prompt,max_tokens,params.top_p\n8, é',
    ],
)
@pytest.mark.parametrize("name", ["prompts.csv", "prompts"])
def test_a_table_reads_alike_however_it_was_saved(tmp_path, text, name):
    assert [(line.echo, line.prompt, line.max_tokens, line.params) for line in table(tmp_path, text, name)] == [
        ({"id": "007"}, 'Say "a",\nb', 8, {"top_p": 0.5}),
        ({"id": "8"}, "é", None, {}),
    ]


def test_a_lone_column_keeps_its_commas_and_spaces(tmp_path):
    assert [line.prompt for line in table(tmp_path, 'prompt\n a, b; c\n"d, e"\n')] == [" a, b; c", "d, e"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("question\na", "no header with a column named prompt"),
        ("prompt,Prompt\na,b", "two columns"),
        ("prompt,params.seed,params.seed\na,1,2", "two columns named params.seed"),
        ("prompt,id\n", "no prompts"),
        ('id,prompt\n1,"a\nb"\n2,', "line 4: the prompt's cell is empty"),
        ('id,prompt\n1,"a\n2,b\n', "line 2: not valid CSV"),
        ("id,prompt\n1,a, b", "line 2: .*more cells"),
        ("prompt;max_tokens\na;1.000", "line 2: max_tokens .*'1.000'"),
    ],
)
def test_a_table_that_is_unclear_is_explained(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        table(tmp_path, text)
