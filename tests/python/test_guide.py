"""Runs the examples of the README and the guide from their own text, and checks what they print.

A `console` block runs in bash, and a `pycon` block in doctest. In the output that either shows,
`...` stands for anything.
"""

import contextlib
import doctest
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from recorded import FIXTURES, ROOT

#: Where tests/python/run has built the command.
BUILT = Path(os.environ["SIMGPU_LIBRARY"]).resolve().parent
BLOCK = re.compile(r"^(<!-- needs .* -->\n)?```(\w*)\n((?s:.*?))^```", re.MULTILINE)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
#: From its first figure on, such a line differs between runs and machines.
MEASURED = re.compile(r"\d.*\b(s|ms|threads?|[KMG]iB)\b.*|(?<=, ms ).*")


def pattern_of(shown: str) -> str:
    """The lines that are shown must come whole and in order. Others may come between them."""
    lines = [" ".join(MEASURED.sub("...", line).split()) for line in shown.splitlines()]
    wanted = [re.escape(it).replace(r"\.\.\.", ".*") for it in lines if it not in ("", "...")]
    return r"(?s:.*?)".join(f"^{line}$" for line in wanted)


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def run_console(block: str) -> None:
    # No test may depend on timing, or reach a server that it has not started.
    block = re.sub(r"--threshold \d+", "--threshold 1e9", block)
    block = block.replace("$ cargo run --release --", "$ aotload")
    commands = COMMAND.findall(re.sub(r"\b8000\b", str(free_port()), block))
    assert commands, block
    script = "".join(f"{command}\necho\n" for command, _ in commands)
    environment = {"PATH": f"{BUILT}:/usr/bin:/bin", "HOME": str(Path.cwd())}
    with Path("printed").open("w+") as printed:
        bash = subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=printed,
            start_new_session=True,
        )
        try:
            status = bash.wait(timeout=300)
        finally:
            # A block that fails may leave its server behind.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(bash.pid, signal.SIGKILL)
        printed.seek(0)
        output = "\n".join(" ".join(line.split()) for line in printed)
    expected = pattern_of("".join(shown for _, shown in commands))
    assert status == 0 and re.search(expected, output, re.MULTILINE), f"{block}\ngave:\n{output}"


def run_pycon(block: str, names: dict[str, object]) -> None:
    test = doctest.DocTestParser().get_doctest(block, {}, "the guide", None, 0)
    test.globs = names
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, clear_globs=False)
    assert outcome.attempted > outcome.failed == 0


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_the_examples_print_what_is_shown(
    page: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    Path("fixtures").symlink_to(FIXTURES)
    blocks = [it[1:] for it in BLOCK.findall((ROOT / page).read_text()) if not it[0]]
    assert any(kind == "console" for kind, _ in blocks)
    names: dict[str, object] = {}
    for kind, block in blocks:
        if kind == "console":
            run_console(block)
        elif kind == "pycon":
            run_pycon(block, names)
        else:
            assert kind in ("", "diff"), f"make this run, or say what it needs:\n{block}"
