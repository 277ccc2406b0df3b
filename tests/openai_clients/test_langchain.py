"""LangChain's `ChatOpenAI`."""

from typing import Literal

import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI


class Capital(pydantic.BaseModel):
    """A country's capital."""

    city: str = pydantic.Field(max_length=20)


@tool
def weather(city: Literal["Paris", "Rome", "Tokyo"]) -> str:
    """The weather in a city."""
    return f"It is 31 degrees in {city}."


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def model(base_url, request):
    settings = {"temperature": 0, "max_tokens": 120, "max_retries": 0, "streaming": request.param}
    return ChatOpenAI(model="smol", base_url=base_url, api_key="none", **settings)


def test_a_bound_tool_is_called_and_its_result_is_used(model):
    messages = [HumanMessage("How warm is it in Rome?")]
    caller = model.bind_tools([weather], tool_choice="any", parallel_tool_calls=False)
    reply = caller.invoke(messages)
    (call,) = reply.tool_calls
    assert (call["name"], call["args"]) == ("weather", {"city": "Rome"})
    final = model.bind_tools([weather]).invoke([*messages, reply, weather.invoke(call)])
    assert "31" in final.content


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(model, method):
    structured = model.with_structured_output(Capital, method=method)
    assert structured.invoke("Which city is the capital of France?") == Capital(city="Paris")
