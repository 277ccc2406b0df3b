"""Decodes greedily with the Python package, and prints the tokens as the command does."""

import json

import numpy

import aotload

ONCE_UPON_A_TIME = [0, 525, 524, 260, 523]

with aotload.load("stories.pt2") as model:
    tokens, seen = list(ONCE_UPON_A_TIME), 0
    for _ in range(24):
        unseen = numpy.array([tokens[seen:]], numpy.int32)
        logits = model(unseen, numpy.arange(seen, len(tokens), dtype=numpy.int32))
        seen = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
print(json.dumps({"tokens": tokens[len(ONCE_UPON_A_TIME) :]}))
