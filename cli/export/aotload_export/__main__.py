"""python -m aotload_export JOB: `aotload export` gives its checked arguments as JSON."""

import json
import signal
import sys
import warnings
from pathlib import Path

from .errors import ExportError


def main() -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    warnings.simplefilter("ignore")  # torch's are for its own developers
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
    return 0


if __name__ == "__main__":
    sys.exit(main())
