"""The Ray example, on a local Ray."""

import json
import os
import subprocess
import sys

import aotload
from recorded import FIXTURES, ROOT

#: Ray starts no more workers than it believes that there are CPUs. The rest keeps it on loopback.
LOCAL = {
    "RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 3}),
    "RAY_ADDRESS": "local",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def test_workers_write_what_one_process_does() -> None:
    model = FIXTURES / "demo/stories.pt2"
    command = [sys.executable, str(ROOT / "examples/ray_batch.py"), str(model), "2"]
    printed = subprocess.check_output(command, env=os.environ | LOCAL, text=True, timeout=600)
    rows = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    engine = aotload.Engine(model, threads=1)
    assert len(rows) == 16
    for row in rows:
        assert row["text"] == engine.generate(row["prompt"], max_new_tokens=8, temperature=0).text
