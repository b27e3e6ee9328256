import json
import subprocess
import sys
from dataclasses import replace

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from systems import needs_links
from tiny_tokenizer import WORDS, write_tokenizer

from outrider.checkpoints.tokenizer_data import read_tokenizer
from outrider.errors import InputError
from outrider.text.tokenizer import Tokenizer


def edit(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


@pytest.mark.parametrize("size", [300, 512, 2000])
def test_the_tiny_tokenizer_has_its_size_and_whole_words(tmp_path, size):
    write_tokenizer(tmp_path, size)
    tokenizer = Tokenizer.load(read_tokenizer(tmp_path))
    assert (tokenizer.size, tokenizer.end_ids, tokenizer.has_chat_template) == (size, (2,), True)
    assert [tokenizer.decode([token]) for token in tokenizer.encode("".join(WORDS))] == WORDS


@pytest.mark.heavy
@given(text=st.text())
def test_text_survives_a_round_trip(byte_level, text):
    assert byte_level.decode(byte_level.encode(text)) == text


def test_a_folder_without_tokenizer_json_has_no_tokenizer(tmp_path):
    assert Tokenizer.load(read_tokenizer(tmp_path)) is None
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e")
    assert Tokenizer.load(read_tokenizer(tmp_path)) is None


def test_tokenizer_json_alone_serves_raw_prompts(folder):
    (folder / "tokenizer_config.json").unlink()
    tokenizer = Tokenizer.load(read_tokenizer(folder))
    assert (tokenizer.end_ids, tokenizer.has_chat_template, len(tokenizer.encode(" four"))) == ((), False, 1)
    with pytest.raises(InputError, match=r"no chat template.*--raw"):
        tokenizer.encode_chat([{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("data", [b"", b"[]", b'{"model": {"ty', b"\xff\x00", b"version https://git-lfs"])
def test_a_damaged_file_is_named(folder, name, data):
    (folder / name).write_bytes(data)
    with pytest.raises(InputError, match=name):
        Tokenizer.load(read_tokenizer(folder))


@needs_links
def test_a_link_to_a_deleted_tokenizer_is_an_error(tmp_path):
    (tmp_path / "tokenizer.json").symlink_to(tmp_path / "gone")
    with pytest.raises(InputError, match=r"tokenizer\.json is missing"):
        Tokenizer.load(read_tokenizer(tmp_path))


@pytest.mark.parametrize("key", ["added_tokens_decoder", "eos_token", "extra_special_tokens", "chat_template"])
@pytest.mark.parametrize("value", [None, 3, "", "\ud800", [1], {"a": 1}, {"1": {}}, {"1": {"content": 5}}])
def test_an_odd_configuration_works_or_is_blamed(folder, key, value):
    edit(folder / "tokenizer_config.json", lambda config: config.update({key: value}))
    try:
        Tokenizer.load(read_tokenizer(folder)).encode("Hi")
    except InputError as error:
        assert "tokenizer_config.json" in str(error)


def test_bos_is_added_once_to_text_and_to_chats(byte_fallback):
    bare = byte_fallback.encode("ab", special_tokens=False)
    assert byte_fallback.encode("ab") == byte_fallback.encode_chat([{"role": "user", "content": "ab"}]) == [1, *bare]
    assert byte_fallback.end_ids == (2,)


def test_stored_truncation_and_padding_are_ignored(folder):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=4)
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer.load(read_tokenizer(folder))
    assert [len(tokenizer.encode(" ha" * count)) for count in (1, 9)] == [1, 9]


def test_tokens_listed_only_in_the_configuration_are_added(folder):
    added = {"301": {"content": "<b>", "special": True}, "300": {"content": "<a>", "special": False}}
    edit(folder / "tokenizer_config.json", lambda config: config.update(added_tokens_decoder=added))
    tokenizer = Tokenizer.load(read_tokenizer(folder))
    assert (tokenizer.encode("<a><b>"), tokenizer.decode([300, 301])) == ([300, 301], "<a>")


def test_special_tokens_may_come_from_the_older_map(folder):
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|endoftext|>"}}')
    assert Tokenizer.load(read_tokenizer(folder)).end_ids == (0, 2)  # the second ends the template's turns


def test_a_harmony_answer_ends_at_a_call_too_but_not_between_its_messages(folder):
    names = ["<|end|>", "<|return|>", "<|call|>"]
    added = {str(300 + n): {"content": name, "special": True} for n, name in enumerate(names)}
    own = {"added_tokens_decoder": added, "eos_token": "<|return|>", "chat_template": "".join(names)}
    edit(folder / "tokenizer_config.json", lambda config: config.update(own))
    assert Tokenizer.load(read_tokenizer(folder)).end_ids == (301, 302)


def test_special_tokens_and_unknown_ids_decode_to_nothing(byte_level):
    assert byte_level.decode([1, byte_level.size, *byte_level.encode("Hi"), -1, 2**40, 2]) == "Hi"


@pytest.mark.parametrize(("text", "cause"), [("ab\ud83d", "U.D83D at character 3"), (b"Hi", "must be a string")])
def test_a_prompt_that_is_not_text_is_refused(byte_level, text, cause):
    with pytest.raises(InputError, match=cause):
        byte_level.encode(text)


def test_only_a_hopeless_prompt_is_refused_by_its_length(byte_level):
    densest = "<|endoftext|>" * 100
    assert byte_level.could_fit(len(densest), len(byte_level.encode(densest)))
    assert not byte_level.could_fit(100_000_000, 8192)


def test_a_drafter_may_have_extra_tokens_at_the_end(folder, byte_level):
    smaller = Tokenizer.load(read_tokenizer(folder))
    assert smaller.size < byte_level.size
    assert smaller.first_difference(byte_level) is byte_level.first_difference(smaller) is None
    assert smaller.first_difference(Tokenizer.load(read_tokenizer(folder))) is None


def test_equal_sizes_with_different_tokens_name_the_first_that_differs(folder):
    target = Tokenizer.load(read_tokenizer(folder))
    [a], [b] = target.encode("A"), target.encode("B")
    edit(folder / "tokenizer.json", lambda values: values["model"]["vocab"].update(A=b, B=a))
    assert (
        target.first_difference(Tokenizer.load(read_tokenizer(folder)))
        == f"token {a} is 'A' in one tokenizer and 'B' in the other"
    )


def test_importing_loads_no_heavy_library():
    code = "import sys, outrider.text.stream, outrider.text.prompts; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"jinja2", "tokenizers", "torch", "transformers"} & set(modules)


def test_a_tokenizer_that_came_from_no_folder_can_be_written_to_one(folder, tmp_path_factory):
    data, copy = replace(read_tokenizer(folder), folder=None), tmp_path_factory.mktemp("copy")
    for name, content in data.files().items():
        (copy / name).write_bytes(content)
    original, again = Tokenizer.load(data), Tokenizer.load(read_tokenizer(copy))
    messages = [{"role": "user", "content": "Hi"}]
    assert (again.encode_chat(messages), again.end_ids) == (original.encode_chat(messages), original.end_ids)
