"""ray_batch.py MODEL WORKERS: has Ray's workers find the next token of many prompts.

Each worker maps the file, so those on one host share one copy of the weights. On a cluster, the
path must name the same file on every host.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy
import ray

import aotload


class NextToken:
    def __init__(self, path: Path) -> None:
        self.model = aotload.load(path, threads=1)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        positions = numpy.arange(batch["prompt"].shape[1], dtype=numpy.int32)
        logits = [self.model(prompt[None], positions)[0, -1] for prompt in batch["prompt"]]
        return batch | {"next": numpy.argmax(logits, axis=1)}


if __name__ == "__main__":
    path, workers = Path(sys.argv[1]).resolve(), int(sys.argv[2])
    # Token ids, as `ray.data.read_parquet` might give them.
    prompts = numpy.random.default_rng(0).integers(90, size=(8 * workers, 4), dtype=numpy.int32)
    results = ray.data.from_items([{"prompt": prompt} for prompt in prompts]).map_batches(
        NextToken,
        fn_constructor_args=[path],
        compute=ray.data.ActorPoolStrategy(size=workers),
        batch_size=2,
    )
    for row in results.iter_rows():
        print(json.dumps({"prompt": row["prompt"].tolist(), "next": int(row["next"])}))
