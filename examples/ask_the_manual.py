"""ask_the_manual.py QUESTION: answers from aotload's manual. It needs `pip install openai numpy`.

One server embeds, ranks and chats. Its budget does not hold the three models, so they take turns:

    aotload serve sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2 \
        ibm-granite/granite-4.0-350m --memory 1100MiB
"""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import openai

EMBEDDER, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
WRITER = "ibm-granite/granite-4.0-350m"
MANUAL = Path(__file__).resolve().parents[1] / "docs"
CANDIDATES, SOURCES = 20, 2


def main(question: str) -> None:
    url = os.environ.get("OPENAI_BASE_URL", "http://localhost:8000/v1")
    client = openai.OpenAI(base_url=url, api_key=os.environ.get("OPENAI_API_KEY", "none"))
    pages = {it.name: it.read_text(encoding="utf-8") for it in sorted(MANUAL.glob("*.md"))}
    sources = {text: name for name, page in pages.items() for text in page.split("\n\n")}
    passages = [it for it in sources if len(it) > 100]

    cut = {"truncate": True}
    embedded = client.embeddings.create(model=EMBEDDER, input=[question, *passages], extra_body=cut)
    vectors = np.array([it.embedding for it in embedded.data])
    nearest = [passages[at] for at in np.argsort(vectors[1:] @ vectors[0])[-CANDIDATES:]]

    body = {"model": RANKER, "query": question, "documents": nearest, "top_n": SOURCES} | cut
    ranked: Any = client.post("/rerank", body=body, cast_to=object)
    best = [nearest[it["index"]] for it in ranked["results"]]

    notes = "\n\n".join(["Answer briefly, from these parts of aotload's manual.", *best])
    answer = client.responses.create(
        model=WRITER, instructions=notes, input=question, max_output_tokens=120
    )
    print(answer.output_text, "\n\nSources:", ", ".join(sorted({sources[it] for it in best})))


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or sys.exit(__doc__))
