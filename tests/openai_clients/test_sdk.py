"""OpenAI's own SDK."""

import json
from typing import Literal

import openai
import pydantic
import pytest

GREEDY = {"model": "smol", "temperature": 0, "max_tokens": 120}


class Weather(pydantic.BaseModel):
    """The weather in a city."""

    city: Literal["Paris", "Rome", "Tokyo"]


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    is_in_europe: bool


def whole(client, **request):
    return client.chat.completions.parse(**GREEDY, **request).choices[0]


def streamed(client, **request):
    with client.chat.completions.stream(**GREEDY, **request) as stream:
        return stream.get_final_completion().choices[0]


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_whole_tool_loop(client, ask):
    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    messages = [{"role": "user", "content": "How warm is it in Rome?"}]
    first = ask(
        client, messages=messages, tools=tools, tool_choice="required", parallel_tool_calls=False
    )
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert (call.function.name, call.function.parsed_arguments) == ("weather", Weather(city="Rome"))

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 31 degrees in Rome."}
    second = ask(client, messages=[*messages, first.message, result], tools=tools)
    assert not second.message.tool_calls and "31" in second.message.content


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_call_that_the_model_chooses_to_make(client, ask):
    """A model this small calls a tool only after it has seen some calls."""
    messages = []
    for city in ("Paris", "Tokyo", "Paris"):
        function = {"name": "weather", "arguments": json.dumps({"city": city})}
        call = {"id": city, "type": "function", "function": function}
        messages += [
            {"role": "user", "content": f"How warm is it in {city}?"},
            {"role": "assistant", "tool_calls": [call]},
        ]
    messages.append({"role": "user", "content": "How warm is it in Rome?"})
    function = {"name": "weather", "parameters": Weather.model_json_schema()}
    request = {"messages": messages, "tools": [{"type": "function", "function": function}]}
    # parse() takes only strict tools, and those would be constrained.
    if ask is whole:
        (choice,) = client.chat.completions.create(**GREEDY, **request).choices
    else:
        choice = ask(client, **request)
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Rome"},
    )


@pytest.mark.parametrize("ask", [whole, streamed])
def test_an_answer_is_parsed_into_its_class(client, ask):
    messages = [{"role": "user", "content": "Which city is the capital of France?"}]
    choice = ask(client, messages=messages, response_format=Capital)
    assert (choice.finish_reason, choice.message.parsed.city) == ("stop", "Paris")


def test_an_answer_that_is_cut_short_is_not_parsed(client):
    messages = [{"role": "user", "content": "Name a capital."}]
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(
            model="smol", messages=messages, response_format=Capital, max_tokens=3
        )


def test_each_of_several_choices_has_its_logprobs(client):
    request = {"messages": [{"role": "user", "content": "Say something."}], "model": "smol"}
    request |= {"n": 3, "seed": 1, "temperature": 1, "max_tokens": 8}
    request |= {"logprobs": True, "top_logprobs": 2}
    choices = client.chat.completions.create(**request).choices
    assert len({it.message.content for it in choices}) == 3
    with client.chat.completions.stream(**request) as stream:
        summed = stream.until_done().current_completion_snapshot.choices
    for choice, twin in zip(choices, summed, strict=True):
        tokens = choice.logprobs.content
        assert "".join(it.token for it in tokens).lstrip() == choice.message.content
        assert [it.model_dump() for it in twin.logprobs.content] == [
            it.model_dump() for it in tokens
        ]
