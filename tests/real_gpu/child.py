"""A step's work runs in a process of its own, which can be measured and ended at its deadline."""

import json
import sys
from collections.abc import Callable
from typing import Any


def call_one_of(*functions: Callable[..., Any]) -> None:
    """The command line has its name and then its arguments as JSON. The result is the last line."""
    (function,) = (it for it in functions if it.__name__ == sys.argv[1])
    print("\n" + json.dumps(function(*json.loads(sys.argv[2]))))
