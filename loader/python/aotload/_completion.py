"""What an `Engine` gives back."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Logprob(NamedTuple):
    """How likely the model finds a token, before any temperature, penalty or mask."""

    token: int
    #: The natural logarithm of its probability.
    logprob: float
    #: The likeliest tokens in its place with theirs, in order.
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Piece:
    """A new token, and the text that has become certain with it, which may be empty."""

    token: int
    text: str
    logprob: Logprob | None


@dataclass(frozen=True)
class Completion:
    """A finished text."""

    text: str
    #: The new tokens, with those that stopped them.
    tokens: list[int]
    stop_reason: Literal["length", "eos", "stop", "context", "cancelled"]
    #: For each new token, if they were asked for.
    logprobs: list[Logprob]
    #: For each token of the prompt but the first, if they were asked for.
    prompt_logprobs: list[Logprob]
    prompt_tokens: int
    #: How many of the prompt's tokens were in the KV cache already.
    cached_tokens: int
    #: The one that was given or drawn.
    seed: int
