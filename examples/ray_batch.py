"""ray_batch.py MODEL WORKERS: has Ray's workers continue many prompts.

Each worker maps the file, so those on one host share one copy of the weights. On a cluster, the
path must name the same file on every host.
"""

import json
import sys
from pathlib import Path
from typing import Any

import ray

import aotload

STARTS = ["Once upon a time", "One day", "The dog", "In the morning"]
NEW_TOKENS = 8


class Writer:
    def __init__(self, path: Path) -> None:
        self.engine = aotload.Engine(path, threads=1)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        completions = self.engine.batch(batch["prompt"], max_new_tokens=NEW_TOKENS, temperature=0)
        return batch | {"text": [it.text for it in completions]}


if __name__ == "__main__":
    path, workers = Path(sys.argv[1]).resolve(), int(sys.argv[2])
    # As `ray.data.read_parquet` might give them.
    prompts = ray.data.from_items([{"prompt": it} for it in STARTS * 2 * workers])
    results = prompts.map_batches(
        Writer,
        fn_constructor_args=[path],
        compute=ray.data.ActorPoolStrategy(size=workers),
        batch_size=4,
    )
    for row in results.iter_rows():
        print(json.dumps(row))
