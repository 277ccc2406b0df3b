"""An agent's loop and the manual's examples on a model that was trained for tools."""

import json
import re
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import torch
import transformers

NAME = "ibm-granite/granite-4.0-350m"
DOCS = Path(__file__).resolve().parents[2] / "docs"
CITY = {"type": "string", "description": "The city's name, as the user wrote it"}


def weather(city=CITY, **more):
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the weather", "parameters": parameters}
    return [{"type": "function", "function": function | more}]


@pytest.fixture(scope="module")
def address(binary, tmp_path_factory):
    package = tmp_path_factory.mktemp("granite") / "granite.pt2"
    flags = ["--dtype", "fp32", "--python", sys.executable]
    subprocess.run([binary, "export", NAME, "-o", package, *flags], check=True)
    command = [binary, "serve", package, "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        yield server.stderr.readline().split()[-1]
        server.terminate()
    package.unlink()


@pytest.fixture(scope="module")
def reference():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)

    def answer(messages, tools):
        prompt = tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)
        return tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)

    return answer


@pytest.mark.parametrize(
    ("question", "city", "tools"),
    [
        ("What is the weather in Bogotá?", "Bogotá", weather(strict=True)),
        (
            "What is the weather in Bogotá?",
            "Bogotá",
            weather(CITY | {"enum": ["Boston", "Bogotá"]}),
        ),
        ("北京的天气怎么样？", "北京", weather()),
    ],
)
def test_a_tool_loop_gives_transformers_values(address, reference, question, city, tools):
    client = openai.OpenAI(base_url=f"{address}/v1", api_key="none")
    messages = [{"role": "user", "content": question}]

    def ask(**more):
        fields = {"model": NAME, "messages": messages, "tools": tools, "max_tokens": 40}
        return client.chat.completions.create(**fields, **more).choices[0]

    expected = json.loads(re.search(r"\{.*\}", reference(messages, tools))[0])
    assert expected == {"name": "get_weather", "arguments": {"city": city}}
    for choice in (ask(), ask(tool_choice="required")):
        (call,) = choice.message.tool_calls
        assert (call.function.name, choice.finish_reason) == ("get_weather", "tool_calls")
        assert json.loads(call.function.arguments) == expected["arguments"]

    result = {"role": "tool", "tool_call_id": call.id, "content": "14 °C and rain"}
    theirs = [
        *messages,
        {"role": "assistant", "content": "", "tool_calls": [{"function": expected}]},
    ]
    messages += [choice.message, result]
    assert ask().message.content == reference([*theirs, result], tools)


@pytest.mark.parametrize("limit", ["", ", max_tokens=30"])
def test_the_manuals_example_names_the_capital(address, capsys, limit):
    code = re.search(r"```python\n(.*?)```", (DOCS / "openai.md").read_text(), re.S)[1]
    code = code.replace("http://localhost:8000", address).replace("=Capital)", f"=Capital{limit})")
    exec(code, {})
    assert capsys.readouterr().out == "city='Paris'\n"
