"""Chat templates, against transformers' `apply_chat_template`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import tokenizers
import transformers

#: The fixture that runs a command, and gives its JSON.
Aotload = Callable[..., Any]

ARGUMENTS = {"zone": "Zürich 😀 <b>", "days": [1, 2], "step": 1e-07, "at": {"b": None, "a": True}}
MESSAGES = [
    {"content": "Be brief.", "role": "system"},
    {"role": "user", "name": "Ann", "content": [{"type": "text", "text": "a[0] <"}]},
    {
        "role": "assistant",
        "content": None,
        "reasoning": "hm",
        "tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": ARGUMENTS}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "0.1", "took": 0.30000000000000004},
]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": 'It\'s "<hot>"\x7f'}}]

CALLS = """
rsplit(',',1) rsplit() rsplit(none,2) split(maxsplit=1) split(sep=',') partition(',')
rpartition(',') rpartition('?') splitlines() splitlines(true) strip() rstrip()
removeprefix('\\x20a') removesuffix('?') find(',',3) rfind(',',0,-8) index('f') rindex(',')
count(',',3) startswith(('x','a'),1) endswith('b',0,4) ljust(22,'.') rjust(2) center(21,'*')
center(22) zfill(20) title() istitle() swapcase() casefold() isidentifier() isdecimal()
"""
EXPRESSIONS = {
    "fields": ["messages", "messages | tojson", "tools", "documents", "effort", "image_token"],
    "tests": [
        f"{value} is {test}"
        for value in ["none", "absent", "'a'", "{}", "[]", "(1,)", "messages[1:]", "1", "true"]
        for test in ["iterable", "sequence", "mapping", "string", "number", "integer", "none"]
    ],
    "tojson": [
        f"[messages, tools, [], {{}}, {{1: 2.0, 0: 1e22}}] | tojson({options})"
        for options in [
            "separators=(',', ':')",
            "sort_keys=true",
            "ensure_ascii=true",
            "true, 1",
            "indent=0",
            "indent='\\t', separators=[';', '=']",
            "indent=none, ensure_ascii=false",
        ]
    ],
    "percent": [
        "'%s!' % 'a'",
        "'%s=%05.1f %d%%' % ('a', 2.25, 3) ~ 'b'",
        "'<' + '%(k)s' % {'k': 1} + '>'",
        "'%s' % [1, 'a']",
        "'%s' % effort.level | upper",
        "'%s' % -2 if 7 % 2 == 1 and not 4 % 2 else 0",
        "[-7 % 3, 7 % -3, 7.5 % 2, 2 * 7 % 4, 7 % 4 * 2, 2 ** 3 % 5, 9 % 2 ** 2, 9 % 5 % 3 - 1]",
        "{'a': (10 - 1) % (messages[1:] | length + 1)}",
        "'100 % {% generation %}'",
    ],
    "numbers": [
        "1e-05 ~ ' ' ~ 1e16 ~ ' ' ~ 2 * 3 ~ -1 ~ 7 % 4 ~ [0.0001, -1.5e-300]",
        "1e-05 | string",
        "['x' | int, ' 12 ' | int, 'f' | int(base=16), none | int(3), 'x' | float]",
    ],
    "methods": [f"' a,b  c-D\\x1f,é\\r\\nf\\x0c '.{call}" for call in CALLS.split()]
    + ["[3, 4].index(4)", "([1] + [1]).count(1)", "effort.copy()"],
    "filters": [
        "'\\x1c a ' | trim",
        "'xax' | trim(chars='x')",
        "'a' | center(4)",
        "'' | default('d', boolean=true) ~ absent | default ~ none | default('d')",
        "'<a href=\"/\">&\\'' | e",
        "'one two three four' | truncate(9)",
    ],
}


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    """A tokenizer with a token for each byte, so that equal tokens are equal text."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {text: at for at, text in enumerate(sorted(byte_level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|user|>", "<|tool|>", "<|end|>", "<image>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def assert_same(
    aotload: Aotload, folder: Path, template: object, tools: object, **arguments: object
) -> None:
    config = {"chat_template": template, "eos_token": "<|end|>", "image_token": "<image>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tools.json").write_text(json.dumps(tools))
    flags = ["--messages", "-", "--chat-template-kwargs", json.dumps(arguments)]
    flags += [] if tools is None else ["--tools", str(folder / "tools.json")]
    ours = aotload("tokenize", folder, *flags, stdin=json.dumps(MESSAGES))["tokens"]
    original = transformers.TokenizersBackend.from_pretrained(folder)
    arguments = {"add_generation_prompt": True, **arguments}
    expected = original.apply_chat_template(MESSAGES, tools, return_dict=False, **arguments)
    assert original.decode(ours).split("\n") == original.decode(expected).split("\n")
    assert ours == expected


@pytest.mark.parametrize("kind", EXPRESSIONS)
def test_expressions(aotload: Aotload, folder: Path, kind: str) -> None:
    template = "".join(f"{at}: {{{{ {it} }}}}\n" for at, it in enumerate(EXPRESSIONS[kind]))
    assert_same(aotload, folder, template, TOOLS, effort={"level": "low", "budget": 1.0})


WITH_TOOLS = """
{%- if tools is iterable and tools | length %}{{ tools | tojson }}{% endif %}
{%- for message in messages %}
    {{- '<|' + message.role + '|>' }}
    {%- for call in message.tool_calls %}
        {%- for key, value in call.function.arguments | dictsort %}<{{ key }}>{{ value }}
        {%- endfor %}
    {%- endfor %}
    {{- message.reasoning_content if enable_thinking }}{{ message.content }}{{ eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}go{% endif %}
"""


@pytest.mark.parametrize("tools", [None, [], TOOLS])
def test_tools_and_arguments(aotload: Aotload, folder: Path, tools: object) -> None:
    assert_same(aotload, folder, WITH_TOOLS, tools, enable_thinking=True)
    named = [{"name": "tool_use", "template": WITH_TOOLS}, {"name": "default", "template": "no"}]
    assert_same(aotload, folder, named, tools, add_generation_prompt=False)
