"""`Engine`, which generates text. It steps from Python, so Ctrl-C comes between two steps."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from aotload import _native
from aotload._completion import Completion, Logprob, Piece
from aotload._errors import InputError
from aotload._load import own_torch
from aotload._loader import Path
from aotload._options import named
from aotload._profile import Profile, profile_from
from aotload._settings import Messages, Prompt, Settings, as_json, native_prompt, native_settings

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Engine:
    """A language model that writes texts. Threads can share one, and their texts share its steps.

    >>> with Engine("fixtures/demo/stories.pt2") as engine:
    ...     engine.generate("Once upon a", max_new_tokens=1, temperature=0).text
    ' time'

    An artifact is native code, so load only what you trust.

    Args:
        path: A package from `aotload export`, or a stock export of a language model.
        tokenizer: A tokenizer's file or folder. By default the package's own, or the one beside it.
        chat_template: "llama2", "llama3", "chatml" or a Jinja file. By default the model's own.
        parallel: The most sequences in one step. Only format 2 runs more than one.
        kv_memory: The most memory for the KV cache of format 2, such as "2GiB".
        prefill_chunk: The most prompt tokens in a step: 128, or more on a GPU or from storage.
        speculation: Whether a step may check guessed tokens too, which changes only the speed.
        device: As for `load`, like the next four.
        cuda_graphs: Whether each step on a GPU is replayed as one launch.
        profile: Whether each operator and kernel is timed, for `take_profile`.
    """

    def __init__(
        self,
        path: Path,
        *,
        tokenizer: Path | None = None,
        chat_template: Path | None = None,
        parallel: int = 8,
        kv_memory: int | str | None = None,
        prefill_chunk: int | None = None,
        speculation: bool = True,
        device: object = None,
        threads: int | None = None,
        memory: int | str | None = None,
        device_memory: int | str | None = None,
        offload: bool = False,
        cuda_graphs: bool = True,
        profile: bool = False,
    ) -> None:
        if parallel < 1 or (prefill_chunk is not None and prefill_chunk < 1):
            raise InputError("parallel and prefill_chunk must be at least 1")
        options = named(
            tokenizer=tokenizer,
            chat_template=chat_template,
            kv_memory=kv_memory,
            prefill_chunk=prefill_chunk,
            speculation=speculation,
            device=device,
            threads=threads,
            libtorch=own_torch(),
            memory=memory,
            device_memory=device_memory,
            offload=offload,
            cuda_graphs=cuda_graphs,
        )
        self._native = _native.Engine(path, options, parallel, profile)
        # A finalizer cannot wait for the engine, so it leaves its batch for the next step to end.
        self._abandoned: deque[int] = deque()
        #: What the exporter called the model, the most tokens in a text, and its tokenizer's file.
        self.name, self.context_length, self.tokenizer_name = self._native.describe()

    def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> Completion:
        """Continues a text or token ids."""
        return self.batch([prompt], **settings)[0]

    def chat(self, messages: Messages, **settings: Unpack[Settings]) -> Completion:
        """Answers messages such as `[{"role": "user", "content": "Hello"}]`."""
        if not all(isinstance(it, Mapping) for it in messages):
            raise TypeError(
                'each message must be a dict, such as {"role": "user", "content": "Hi"}'
            )
        return self.generate(messages, **settings)

    def batch(
        self, prompts: Iterable[Prompt], *, samples: int = 1, **settings: Unpack[Settings]
    ) -> list[Completion]:
        """Runs prompts or chats side by side, and gives the `samples` of one after another's."""
        if isinstance(prompts, str):
            raise TypeError("batch takes a list of prompts, and generate takes one")
        batch = _Batch(self, list(prompts), samples, settings)
        try:
            while not batch.is_done:
                batch.poll()
        finally:
            batch.abandon()
        return [batch.completions[key] for key in sorted(batch.completions)]

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Stream:
        """Continues a prompt or answers a chat, a token at a time."""
        return Stream(_Batch(self, [prompt], 1, settings))

    def encode(
        self, prompt: Prompt, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The tokens that the model would get for a prompt or a chat."""
        return self._native.encode(native_prompt(prompt), as_json(chat_template_kwargs))

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of tokens, without the special ones."""
        return self._native.decode(list(tokens))

    def take_profile(self) -> Profile:
        """Where the time of its steps has gone since the last profile. It needs `profile=True`."""
        return profile_from(self._native.take_profile())

    def close(self) -> None:
        """Frees the model and its KV cache now."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Batch:
    """Prompts that were added together."""

    def __init__(
        self, engine: Engine, prompts: list[Prompt], samples: int, settings: Settings
    ) -> None:
        self._native, self._abandoned = engine._native, engine._abandoned
        self._count = len(prompts) * samples
        arguments = [native_prompt(it) for it in prompts], native_settings(settings, samples)
        added: list[int] = []
        self.abandon = weakref.finalize(self, self._abandoned.extend, added)
        try:
            # Ctrl-C during `add` is raised before an assignment would keep its result.
            added.extend(itertools.starmap(self._native.add, [arguments]))
        except BaseException:
            self.abandon()
            raise
        [self._number] = added
        self.completions: dict[tuple[int, int], Completion] = {}

    @property
    def is_done(self) -> bool:
        return len(self.completions) == self._count or not self.abandon.alive

    def cancel(self) -> None:
        self._native.cancel(self._number)

    def poll(self) -> list[Piece]:
        abandoned, pieces = [], []
        with contextlib.suppress(IndexError):  # another thread may take the last one first
            while True:
                abandoned.append(self._abandoned.popleft())
        for index, sample, content in self._native.poll(self._number, abandoned):
            if isinstance(content, BaseException):
                self.abandon()
                raise content
            if isinstance(content, dict):
                for name in ("logprobs", "prompt_logprobs"):
                    content[name] = [Logprob(*it) for it in content[name]]
                self.completions[index, sample] = Completion(**content)
            else:
                token, text, logprob = content
                pieces.append(Piece(token, text, logprob and Logprob(*logprob)))
        return pieces


class Stream(Iterator[Piece]):
    """The pieces of one text. One that is dropped before its end is cancelled."""

    def __init__(self, batch: _Batch) -> None:
        self._batch = batch
        self._pieces: deque[Piece] = deque()

    def __next__(self) -> Piece:
        while not self._pieces and not self._batch.is_done:
            self._pieces += self._batch.poll()
        if not self._pieces:
            raise StopIteration
        return self._pieces.popleft()

    def cancel(self) -> None:
        """Ends the text where it is. Any thread may call this."""
        self._batch.cancel()

    def completion(self) -> Completion:
        """Waits for the end of the text, and gives all of it."""
        while not self._batch.is_done:
            self._pieces += self._batch.poll()
        if not self._batch.completions:
            raise InputError("the stream has failed, and has no completion")
        return self._batch.completions[0, 0]
