import contextlib
import os
import subprocess
from pathlib import Path

import openai
import pytest

ROOT = Path(__file__).resolve().parents[2]
AOTLOAD = os.environ.get("AOTLOAD", str(ROOT / "target/debug/aotload"))


@pytest.fixture(scope="session")
def checkpoint():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def binary():
    return AOTLOAD


@pytest.fixture(scope="session")
def serving():
    """Starts a server, and gives its URL and its process."""

    @contextlib.contextmanager
    def start(*arguments):
        command = [AOTLOAD, "serve", *map(str, arguments), "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            log = ""
            for line in server.stderr:
                log += line
                if "http://127.0.0.1:" in line:
                    break
            else:
                pytest.fail(log)
            try:
                yield f"{line.split()[-1]}/v1", server
            finally:
                server.terminate()

    return start


@pytest.fixture(scope="session")
def base_url(checkpoint, serving):
    """SmolLM2's own template has no place for tools. fp32 allows a close comparison."""
    with serving(checkpoint, "--dtype", "fp32", "--chat-template", "chatml") as (url, _):
        yield url


@pytest.fixture(scope="session")
def client(base_url):
    """Its strict mode checks each response against the types that are made from OpenAI's schema."""
    return openai.OpenAI(
        base_url=base_url, api_key="none", max_retries=0, _strict_response_validation=True
    )
