"""What schemas and tool lists cost the server: its decoding rate, and time and memory by size."""

import argparse
import contextlib
import json
import resource
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from commands import AOTLOAD, spread

#: The writable memory that the server may add to what it has at its start.
CAP = 512 << 20
NEW_TOKENS = 128
QUESTION = [{"role": "user", "content": "List ten people, each with a name, an age and a city."}]
Json = dict[str, Any]


class Server:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stderr is not None
        self.url = process.stderr.readline().split()[-1] + "/v1/chat/completions"
        self.status = Path(f"/proc/{process.pid}/status")
        self.seconds({}, 1)
        most = self.bytes_of("VmData") + CAP
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (most, most))

    def send(self, fields: Json) -> Any:
        body = json.dumps({"messages": QUESTION, "temperature": 0} | fields).encode()
        try:
            return urllib.request.urlopen(self.url, body)
        except urllib.error.HTTPError as refusal:
            return refusal

    def bytes_of(self, name: str) -> int:
        return int(self.status.read_text().split(f"{name}:")[1].split()[0]) * 1024

    def peak_mib(self) -> float:
        return self.bytes_of("VmHWM") / 2**20

    def seconds(self, fields: Json, tokens: int, status: int = 200) -> float:
        """For an answer that must have so many tokens."""
        started = time.perf_counter()
        with self.send(fields | {"max_tokens": tokens}) as response:
            reply = json.load(response)
        assert response.status == status, reply
        assert status != 200 or reply["usage"]["completion_tokens"] == tokens, reply
        return time.perf_counter() - started


@contextlib.contextmanager
def serving(aotload: str, artifact: Path) -> Iterator[Server]:
    command = [aotload, "serve", str(artifact), "--port", "0", "--chat-template", "chatml"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()


def record(properties: Json) -> Json:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def as_format(schema: Json) -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def wide(properties: int) -> Json:
    return record({f"field_{at}": {"type": "string"} for at in range(properties)})


def required_tools(count: int) -> Json:
    functions = [{"name": f"tool_{at}", "parameters": wide(3)} for at in range(count)]
    tools = [{"type": "function", "function": it} for it in functions]
    return {"tools": tools, "tool_choice": "required"}


def print_rates(server: Server, rounds: int) -> None:
    """Each round takes every kind in turn. The time for a first token is left out."""
    name = {"type": "string", "maxLength": 40}
    person = record({"name": name, "age": {"type": "integer"}, "city": {"type": "string"}})
    kinds: dict[str, Json] = {
        "None": {"ignore_eos": True},
        "A list of records": as_format({"type": "array", "items": person, "minItems": 50}),
        "An object of 200 strings": as_format(wide(200)),
    }
    rates: dict[str, list[float]] = {kind: [] for kind in kinds}
    for fields in kinds.values():
        server.seconds(fields, 1)
    for _ in range(rounds):
        for kind, fields in kinds.items():
            decoding = server.seconds(fields, NEW_TOKENS + 1) - server.seconds(fields, 1)
            rates[kind].append(NEW_TOKENS / decoding)
    print("| Schema | Tokens/s | Cost, % |\n|---|---|---|")
    for kind, own in rates.items():
        costs = [100 * (1 - it / free) for it, free in zip(own, rates["None"], strict=True)]
        print(f"| {kind} | {spread(own, 0)} | {spread(costs, 1)} |")


def print_sizes(aotload: str, artifact: Path) -> None:
    """A fresh server for each, which has answered one small request with a schema."""
    print("| Request | Status | First token or refusal, ms | Added peak, MiB |\n|---|---|---|---|")
    requests = [(f"{it} properties", as_format(wide(it)), 200) for it in (50, 500, 5000)]
    requests += [("20000 properties", as_format(wide(20_000)), 400)]
    requests += [(f"{it} tools", required_tools(it), 200) for it in (6, 60)]
    requests += [(f"{it} tools", required_tools(it), 400) for it in (1024, 5000)]
    for name, fields, status in requests:
        with serving(aotload, artifact) as server:
            server.seconds(as_format(wide(1)), 1)
            before, seconds = server.peak_mib(), server.seconds(fields, 1, status)
            print(
                f"| {name} | {status} | {1000 * seconds:.0f} | {server.peak_mib() - before:.0f} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["rates", "sizes"])
    parser.add_argument("artifact", type=Path, help="a language model with 8,192 tokens of context")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--aotload", default=AOTLOAD)
    arguments = parser.parse_args()
    if arguments.table == "sizes":
        print_sizes(arguments.aotload, arguments.artifact)
    else:
        with serving(arguments.aotload, arguments.artifact) as server:
            print_rates(server, arguments.rounds)


if __name__ == "__main__":
    main()
