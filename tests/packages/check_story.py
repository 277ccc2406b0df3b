"""check_story.py NAME: compares the tokens in the JSON on stdin with torch's for the demo."""

import array
import json
import sys
from pathlib import Path


def torchs_tokens() -> list[int]:
    """Read by hand, since this Python has no packages."""
    stored = Path("stories.answers.safetensors").read_bytes()
    header_end = 8 + int.from_bytes(stored[:8], "little")
    start, end = json.loads(stored[8:header_end])["greedy"]["data_offsets"]
    return array.array("i", stored[header_end + start : header_end + end]).tolist()


if __name__ == "__main__":
    found, expected = json.load(sys.stdin)["tokens"], torchs_tokens()
    if found != expected:
        sys.exit(f"{sys.argv[1]} wrote {found}, and torch {expected}")
    print(f"ok: {sys.argv[1]} wrote torch's {len(found)} tokens")
