"""`aotload.Engine`, on a package of format 2 and on a stock export."""

import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
import pytest

import aotload
from recorded import DEMO, FIXTURES, tensors_in

PAGED = FIXTURES / "artifacts/2.16-format-2.pt2"
ANSWERS = tensors_in(PAGED.with_suffix(".answers.safetensors"))


@pytest.fixture
def engine() -> Iterator[aotload.Engine]:
    with aotload.Engine(PAGED) as engine:
        yield engine


def test_it_gives_transformers_tokens_and_logprobs(engine: aotload.Engine) -> None:
    found = engine.generate(ANSWERS["prompt"], max_new_tokens=24, logprobs=2)
    assert (found.tokens, found.stop_reason) == (ANSWERS["greedy"].tolist(), "length")
    for logits, (token, logprob, top) in zip(ANSWERS["logits"], found.logprobs, strict=False):
        assert logprob == pytest.approx(logits[token] - numpy.logaddexp.reduce(logits), abs=1e-4)
        assert [it for it, _ in top] == numpy.argsort(-logits)[:2].tolist()


def test_a_batch_a_stream_and_threads_give_what_each_gives_alone(engine: aotload.Engine) -> None:
    prompts = ["Once upon a time", [5, 9, 200], [{"role": "user", "content": "Hello"}]] * 2
    settings = {"max_new_tokens": 60, "temperature": 1.0, "seed": 3}
    alone = [engine.generate(it, **settings).text for it in prompts]
    assert len(set(alone)) == 3
    assert engine.chat(prompts[2], **settings).text == alone[2]
    samples = engine.batch(prompts, samples=2, **settings)
    assert [it.text for it in samples[::2]] == alone
    assert [it.seed for it in samples[:3]] == [3, 4, 3]
    with ThreadPoolExecutor(6) as pool:
        streamed = pool.map(
            lambda it: "".join(p.text for p in engine.stream(it, **settings)), prompts
        )
    assert list(streamed) == alone


@pytest.mark.parametrize("path", [PAGED, DEMO])
def test_a_stream_that_is_cancelled_or_dropped_frees_its_place(path: Path) -> None:
    engine, steps = aotload.Engine(path, parallel=1), []
    stream = engine.stream("Once", ignore_eos=True)
    first = next(stream)
    stream.cancel()
    assert (stream.completion().tokens, stream.completion().stop_reason) == (
        [first.token],
        "cancelled",
    )
    next(engine.stream("Once", ignore_eos=True, allowed_tokens=steps.append))
    assert len(engine.generate("Once", max_new_tokens=3).tokens) == 3
    assert steps == [[]]


@pytest.mark.parametrize("delay", [0.01, 1], ids=["while it is added", "while it runs"])
def test_ctrl_c_ends_a_batch_and_the_engine_goes_on(engine: aotload.Engine, delay: float) -> None:
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()
            engine.batch([[5]] * 500, samples=100)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert engine.generate(ANSWERS["prompt"], max_new_tokens=1).tokens == [ANSWERS["greedy"][0]]


def test_allowed_tokens_constrain_a_text_and_their_errors_reach_the_caller(
    engine: aotload.Engine,
) -> None:
    counted = engine.generate([5], max_new_tokens=3, allowed_tokens=lambda it: [10 + len(it)])
    assert counted.tokens == [10, 11, 12]
    with pytest.raises(ZeroDivisionError):
        engine.generate([5], allowed_tokens=lambda _: [1 // 0])
    with pytest.raises(aotload.Error, match="within its own call"):
        engine.generate([5], allowed_tokens=engine.decode)


@pytest.mark.parametrize(
    ("prompt", "settings", "kind", "phrase"),
    [
        ([], {}, aotload.InputError, "empty"),
        ([-1], {}, aotload.InputError, "out of range"),
        ([768], {}, aotload.InputError, "out of range"),
        ([1] * 1025, {}, aotload.InputError, "holds 1024"),
        (["a", "b"], {}, TypeError, "a prompt is"),
        ([{"content": "a"}], {}, aotload.InputError, "role"),
        ("a", {"max_tokens": 1}, TypeError, "max_tokens is no setting"),
        ("a", {"top_k": -1}, aotload.InputError, "top_k"),
        ("a", {"top_p": 2}, aotload.InputError, "top_p"),
        ("a", {"allowed_tokens": lambda _: []}, aotload.InputError, "allows no token"),
    ],
)
def test_a_wrong_request_is_refused(
    engine: aotload.Engine, prompt: Any, settings: Any, kind: type[Exception], phrase: str
) -> None:
    with pytest.raises(kind, match=phrase):
        engine.generate(prompt, **settings)
