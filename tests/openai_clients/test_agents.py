"""Agent libraries as they come, which is with the Responses API, on a model made for tools."""

import asyncio

import agents
import openai
import pydantic
import pydantic_ai
import pytest

GRANITE = "ibm-granite/granite-4.0-350m"
QUESTION = "What is the weather in Bogotá?"


class Capital(pydantic.BaseModel):
    city: str
    country: str


@pytest.fixture(scope="module", autouse=True)
def environment(serving):
    agents.set_tracing_disabled(True)  # it would send each run to OpenAI
    with serving(GRANITE) as (url, _), pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", url)
        patch.setenv("OPENAI_API_KEY", "none")
        yield


def test_openai_agents_runs_a_tool_whole_and_streamed():
    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return "14 °C and rain"

    async def run():
        agent = agents.Agent(name="Forecaster", tools=[get_weather])
        whole = await agents.Runner.run(agent, QUESTION)
        streamed = agents.Runner.run_streamed(agent, QUESTION)
        events = [it.data async for it in streamed.stream_events() if hasattr(it, "data")]
        text = "".join(it.delta for it in events if it.type == "response.output_text.delta")
        assert "14" in whole.final_output and whole.final_output == streamed.final_output == text

    asyncio.run(run())
    assert asked == ["Bogotá"] * 2


@pytest.mark.parametrize("output", [Capital, pydantic_ai.NativeOutput(Capital)])
def test_pydantic_ai_gets_its_output_type(output):
    agent = pydantic_ai.Agent(f"openai:{GRANITE}", output_type=output)
    assert type(agent.model).__name__ == "OpenAIResponsesModel"
    found = asyncio.run(agent.run("Which city is the capital of France?")).output
    assert found == Capital(city="Paris", country="France")


@pytest.mark.parametrize("limit", [3, 60])
def test_replies_and_events_fit_the_types_of_openais_specification(limit):
    responses = openai.OpenAI(_strict_response_validation=True).responses
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tool = {"type": "function", "name": "get_weather", "parameters": parameters, "strict": True}
    for tools, kind in [([], "message"), ([tool], "function_call")]:
        fields = {"model": GRANITE, "input": QUESTION, "tools": tools, "max_output_tokens": limit}
        whole = responses.create(**fields)
        *_, last = responses.create(**fields, stream=True)
        assert (last.response.status, last.response.output_text) == (
            whole.status,
            whole.output_text,
        )
        assert whole.status == "incomplete" if limit == 3 else whole.output[0].type == kind
