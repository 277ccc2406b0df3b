"""Real tokenizers and chat templates, against their Python originals."""

import json
import random
import shutil
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import pytest
import sentencepiece
import tiktoken
import tokenizers
import transformers
from tiktoken.load import load_tiktoken_bpe
from transformers.convert_slow_tokenizer import TikTokenConverter

from aotload_export.repository import locate

#: The fixture that runs a command, and gives its JSON.
Aotload = Callable[..., Any]

SAMPLES = [
    "Hello, my name is Zoë O'Neil; I'LL pay $1,234,567.89 (or 3½) on 2024-02-29!",
    "你好世界。東京でラーメンを食べた。안녕하세요 Привет, мир! Γειά σου مرحبا שלום नमस्ते สวัสดี",
    "😀👩‍👩‍👧‍👦🇫🇷 ❤️👍🏽 e\u0301 ﬁ ① \U00020000 \ufffd \u2581a",
    "def f(x):\n\tif x <= 0:\n        return {'a': [1, 2]}  # no\n\n\n    }\n",
    "  a  b   c\u00a0d\u2003e\u3000f\u200bg \t \n \n\x0b\x0c\x85\u2028" + " " * 37 + "z  ",
    "<s></s><unk><|eot_id|><|im_end|>[INST]",
]
SHUFFLED = "".join(
    random.Random(1).choices([*"".join(SAMPLES), *" ".join(SAMPLES).split(" ")], k=6000)
)
TEXTS = ["", " " + "\n".join(SAMPLES) + " ", SHUFFLED + "."]
# Meta's own, which is not in the file.
LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def packaged(package: str, name: str) -> Path:
    return Path(metadata.distribution(package).locate_file(f"{package}/{name}"))


def llama_3_file() -> Path:
    return packaged("llama_models", "llama3/tokenizer.model")


def smol_folder() -> Path:
    return locate("HuggingFaceTB/SmolLM2-135M-Instruct", ["tokenizer*.json"])


def llama_3() -> tiktoken.Encoding:
    ranks = load_tiktoken_bpe(str(llama_3_file()))
    return tiktoken.Encoding("", pat_str=LLAMA_3_PATTERN, mergeable_ranks=ranks, special_tokens={})


def assert_same(
    aotload: Aotload,
    path: Path,
    encode: Callable[[str], list[int]],
    decode: Callable[[list[int]], str],
) -> None:
    for text in TEXTS:
        ours, expected = aotload("tokenize", path, "--prompt", text), encode(text)
        assert ours["tokens"] == expected
        assert ours["text"] == decode(expected)


def converted(folder: Path, kind: str) -> Path:
    """As transformers makes one of Llama 2's or of Llama 3's file."""
    if kind == "byte fallback":
        shutil.copy(
            packaged("mistral_common", "data/tokenizer.model.v1"), folder / "tokenizer.model"
        )
        backend = transformers.LlamaTokenizer.from_pretrained(folder).backend_tokenizer
    else:
        backend = TikTokenConverter(
            str(llama_3_file()), LLAMA_3_PATTERN, extra_special_tokens=[]
        ).converted()
    backend.save(str(folder / "converted.json"))
    return folder / "converted.json"


@pytest.mark.parametrize("kind", ["bytes", "byte fallback", "whole words", "unigram"])
def test_tokenizer_json(aotload: Aotload, tmp_path: Path, kind: str) -> None:
    if kind == "unigram":
        path = locate("google-t5/t5-small", ["tokenizer.json"]) / "tokenizer.json"
    else:
        path = smol_folder() / "tokenizer.json" if kind == "bytes" else converted(tmp_path, kind)
    original = tokenizers.Tokenizer.from_file(str(path))
    assert_same(aotload, path, lambda text: original.encode(text).ids, original.decode)


@pytest.mark.parametrize(
    "name", ["tokenizer.model.v1", "mistral_instruct_tokenizer_240323.model.v3", "t5"]
)
def test_sentencepiece(aotload: Aotload, name: str) -> None:
    """Mistral's are of Llama 2's kind. T5's is a unigram model that normalizes."""
    path = (
        locate("google-t5/t5-small", ["spiece.model"]) / "spiece.model"
        if name == "t5"
        else packaged("mistral_common", f"data/{name}")
    )
    original = sentencepiece.SentencePieceProcessor(str(path), add_bos=name != "t5")
    assert_same(aotload, path, original.encode, original.decode)


def test_llama_3(aotload: Aotload) -> None:
    original = llama_3()
    assert_same(
        aotload,
        llama_3_file(),
        lambda text: [128000, *original.encode(text)],
        lambda ids: original.decode(ids[1:]),
    )


def described(text: str, **flags: bool) -> dict[str, Any]:
    plain = dict.fromkeys(["special", "lstrip", "rstrip", "normalized", "single_word"], False)
    return {"content": text, **plain, **flags}


@pytest.mark.parametrize("source", ["added_tokens.json", "tokenizer_config.json"])
@pytest.mark.parametrize("kind", ["json", "sentencepiece", "sentencepiece, not legacy"])
def test_tokens_that_only_the_settings_add(
    aotload: Aotload, tmp_path: Path, kind: str, source: str
) -> None:
    config: dict[str, Any] = {"eos_token": "<|stop|>", "additional_special_tokens": ["<|go|>"]}
    if kind == "json":
        shutil.copy(smol_folder() / "tokenizer.json", tmp_path)
        size, reader = 49152, transformers.TokenizersBackend
    else:
        model = packaged("mistral_common", "data/tokenizer.model.v1")
        shutil.copy(model, tmp_path / "tokenizer.model")
        config |= {"legacy": kind == "sentencepiece", "add_bos_token": True}
        size, reader = 32000, transformers.LlamaTokenizer
    if source == "added_tokens.json":
        listed = {"<|go|>": size + 1, "<|stop|>": size, "<word>": size + 2}
        (tmp_path / source).write_text(json.dumps(listed))
    else:
        config["added_tokens_decoder"] = {
            size: described("<|stop|>", special=True, lstrip=True),
            size + 1: described("<|go|>", special=True, rstrip=True),
            size + 2: described("<word>"),
        }
    config["chat_template"] = "<|go|>\n{{ messages[0].content }}\n{{ eos_token }}So"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    original = reader.from_pretrained(tmp_path)

    text = "One<|go|>\ntwo<word>three\n<|stop|>"
    ours = aotload("tokenize", tmp_path, "--prompt", text)
    assert ours["tokens"] == original.encode(text)
    assert {size, size + 1, size + 2} < set(ours["tokens"])
    assert ours["text"] == original.decode(ours["tokens"], skip_special_tokens=True)

    messages = [{"role": "user", "content": "a<word>b"}]
    expected = original.apply_chat_template(messages, return_dict=False)
    assert chat_tokens(aotload, tmp_path, messages) == expected
    spelled = chat_tokens(aotload, tmp_path, [{"role": "user", "content": "<|stop|>"}])
    assert spelled.count(size) == 1


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer.model"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"legacy": False},
        {"legacy": True},
        {"legacy": True, "add_prefix_space": False},
        {"add_bos_token": False, "add_eos_token": True},
    ],
)
def test_a_tokenizer_of_llama_2s_time_follows_its_settings(
    aotload: Aotload, tmp_path: Path, file: str, settings: dict[str, bool]
) -> None:
    if file == "tokenizer.json":
        old = tokenizers.Tokenizer.from_file(str(converted(tmp_path, "byte fallback")))
        steps = tokenizers.normalizers
        old.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
        old.pre_tokenizer = None
        old.save(str(tmp_path / file))
    else:
        shutil.copy(packaged("mistral_common", "data/tokenizer.model.v1"), tmp_path / file)
    template = "{% for m in messages %}<|user|>\n{{ m.content + eos_token }}\n{% endfor %}"
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": template, "add_bos_token": True}
    config |= {"bos_token": "<s>", "eos_token": "</s>"} | settings
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    original = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in ["Hello there", " Hello", "a</s>b</s> c", SAMPLES[0]]:
        assert aotload("tokenize", tmp_path, "--prompt", text)["tokens"] == original.encode(text)
    expected = original.apply_chat_template(MESSAGES, return_dict=False)
    assert chat_tokens(aotload, tmp_path, MESSAGES) == expected


MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": ' 你好 "<b>"\n'},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nHi 😀"},
    {"role": "user", "content": "And?"},
]
# What the templates of Llama 3.2, Mistral and Qwen3 ask of Jinja.
DEMANDING = """{{- bos_token }}{{ strftime_now("%b %Y") if strftime_now is defined }}
{%- set seen = namespace(last=-1) %}
{% for message in messages[::-1] %}
    {% if message.role == "user" and not message.content.startswith("<") %}
        {% set seen.last = messages | length - 1 - loop.index0 %}
        {% break %}
    {% endif %}
{% endfor %}
  {# a note #}
{% for message in messages if message['role'] != 'tool' %}
    {{ message.role.upper() }} {{ loop.index0 == seen.last }} {{ tools }}
    {{ loop.previtem.role if not loop.first }}
    {% generation %}
    {{ message.content.split('</think>')[-1].lstrip('\\n') | trim }}{% endgeneration %}
    {{ [message.content, {"k": 1.5, "a": none}] | tojson }}{{ {"k": [1]} | tojson(indent=4) }}
    {%- if message.tool_calls is defined or tools is not none %}
    {{ raise_exception("no") }}{% endif %}
{{ eos_token }}{% endfor %}
{% if add_generation_prompt and enable_thinking is not defined %}go{% endif %}
"""


def chat_tokens(aotload: Aotload, path: Path, messages: list[dict[str, str]]) -> list[int]:
    return aotload("tokenize", path, "--messages", "-", stdin=json.dumps(messages))["tokens"]


@pytest.mark.parametrize("template", [None, DEMANDING])
@pytest.mark.parametrize("messages", [MESSAGES, MESSAGES[3:]])
def test_a_template_renders_as_in_transformers(
    aotload: Aotload, tmp_path: Path, template: str | None, messages: list[dict[str, str]]
) -> None:
    for path in smol_folder().glob("tokenizer*.json"):
        shutil.copy(path, tmp_path)
    if template:
        (tmp_path / "chat_template.jinja").write_text(template)
    original = transformers.AutoTokenizer.from_pretrained(tmp_path)
    text = original.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    # transformers 5 would replace the file's own way of splitting digits.
    encoder = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    ours = chat_tokens(aotload, tmp_path, messages)
    assert (original.decode(ours), ours) == (text, encoder.encode(text).ids)


def test_llama_3s_format_is_built_in(aotload: Aotload) -> None:
    encode, expected = llama_3().encode, [128000]
    messages = [*MESSAGES[:3], {"role": "user", "content": "<|eot_id|>"}]
    for message in messages:
        expected += [128006, *encode(message["role"]), 128007]
        expected += [*encode("\n\n" + message["content"].strip()), 128009]
    expected += [128006, *encode("assistant"), 128007, *encode("\n\n")]
    assert chat_tokens(aotload, llama_3_file(), messages) == expected


def test_llama_2s_format_is_built_in(aotload: Aotload) -> None:
    path = packaged("mistral_common", "data/tokenizer.model.v1")
    encode = sentencepiece.SentencePieceProcessor(str(path)).encode
    system, question, answer, last = (message["content"] for message in MESSAGES)
    first = f"<<SYS>>\n{system}\n<</SYS>>\n\n{question}".strip()
    expected = [
        1,
        *encode(f"[INST] {first} [/INST] {answer} "),
        2,
        1,
        *encode(f"[INST] {last} [/INST]"),
    ]
    assert chat_tokens(aotload, path, MESSAGES) == expected
