"""Replies against OpenAI's OpenAPI document: `openapi.json` of github.com/openai/openai-openapi."""

import json
import os
from pathlib import Path

import httpx
import jsonschema
import pytest

DOCUMENT = os.environ.get("OPENAI_SPECIFICATION")
pytestmark = pytest.mark.skipif(not DOCUMENT, reason="OPENAI_SPECIFICATION names no openapi.json")

PARAMETERS = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS = [{"type": "function", "function": {"name": "lamp", "parameters": PARAMETERS}}]
CHAT = {"model": "smol", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 60}
TEXT = {"model": "smol", "prompt": "Once", "max_tokens": 4}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
CHATS = [
    {"max_tokens": 4},
    {"max_tokens": 4, "n": 2, "logprobs": True, "top_logprobs": 2},
    {"tools": TOOLS, "tool_choice": "required", "logprobs": True},
    {"response_format": {"type": "json_object"}, "max_tokens": 8},
]
TEXTS = [{}, {"prompt": ["a", "é"], "n": 2, "logprobs": 2}, {"echo": True, "logprobs": 1}]


def with_nulls(schema):
    """Parts of the document still have OpenAPI 3.0's `nullable`, which JSON Schema lacks."""
    if isinstance(schema, list):
        return [with_nulls(it) for it in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {key: with_nulls(it) for key, it in schema.items()}
    return {"anyOf": [converted, {"type": "null"}]} if schema.get("nullable") is True else converted


@pytest.fixture(scope="module")
def check():
    components = with_nulls(json.loads(Path(DOCUMENT).read_text())["components"])

    def check(reply, name):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(reply)

    return check


def replies(url, body):
    text = httpx.post(url, json=body | {"seed": 1}, timeout=120).text
    if not body.get("stream"):
        return [json.loads(text)]
    *events, last = [it.removeprefix("data: ") for it in text.strip().split("\n\n")]
    assert events and last == "[DONE]"
    return map(json.loads, events)


@pytest.mark.parametrize("fields", CHATS)
def test_chats(base_url, check, fields):
    for mode, name in [({}, "Response"), (STREAM, "StreamResponse")]:
        for reply in replies(f"{base_url}/chat/completions", CHAT | fields | mode):
            check(reply, f"CreateChatCompletion{name}")
            with pytest.raises(jsonschema.ValidationError):
                check(reply | {"choices": [{"index": 0}]}, f"CreateChatCompletion{name}")


@pytest.mark.parametrize("fields", TEXTS)
@pytest.mark.parametrize("mode", [{}, STREAM], ids=["whole", "streamed"])
def test_completions(base_url, check, fields, mode):
    for reply in replies(f"{base_url}/completions", TEXT | fields | mode):
        # The schema has no place for two nulls that clients count on: the finish_reason of an
        # unfinished chunk, and the logprobs of a prompt's first token.
        for choice in reply["choices"]:
            if mode and choice["finish_reason"] is None:
                choice["finish_reason"] = "stop"
            for name in ("token_logprobs", "top_logprobs") if fields.get("echo") else ():
                assert choice["logprobs"][name].pop(0) is None
        check(reply, "CreateCompletionResponse")


def test_models_and_errors(base_url, check):
    check(httpx.get(f"{base_url}/models").json(), "ListModelsResponse")
    check(httpx.post(f"{base_url}/completions", json=TEXT | {"n": 0}).json(), "ErrorResponse")
    check(httpx.post(f"{base_url}/completions", content="{").json(), "ErrorResponse")
