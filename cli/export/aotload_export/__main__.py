"""python -m aotload_export JOB: `aotload export` gives its checked arguments as JSON."""

import gc
import json
import os
import signal
import sys
import warnings
from pathlib import Path

from .errors import ExportError


def _interrupt(*_: object) -> None:
    """It comes again, since torch swallows an exception in some places."""
    signal.alarm(5)
    raise KeyboardInterrupt


def main() -> int:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
        signal.signal(number, _interrupt)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _interrupt)
    warnings.simplefilter("ignore")  # torch's are for its own developers
    gc.set_threshold(200_000)  # torch makes millions of objects that live to the end
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # most of an export has one thread
    job = json.loads(sys.argv[1])
    try:
        from .export import export  # importing torch takes seconds, and can be interrupted too

        export(**job | {"output": Path(job["output"])})
    except (ExportError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("error: interrupted, and nothing was written", file=sys.stderr)
        return 1
    finally:
        signal.alarm(0)
    return 0


if __name__ == "__main__":
    sys.exit(main())
