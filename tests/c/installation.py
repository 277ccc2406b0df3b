"""An installed C library, and how the tests compile and run programs against it."""

import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HERE = ROOT / "tests/c"
FIXTURES = ROOT / "fixtures"
DEMO = FIXTURES / "demo/stories.pt2"
EXAMPLES = ROOT / "examples/embed"

WARNINGS = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
COMPILERS = {
    ".c": ["gcc", "-std=c99", *WARNINGS],
    ".cpp": ["g++", "-std=c++17", *WARNINGS],
    ".f90": ["gfortran", "-std=f2008", "-Wall", "-Werror"],
}


def run(*command: object, **environment: object) -> str:
    """Gives what it printed. It must succeed."""
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, env=variables, timeout=1200)
    assert done.returncode == 0, f"{shlex.join(words)}: {done.returncode}\n{done.stderr[-6000:]}"
    return done.stdout


@dataclass(frozen=True)
class Installation:
    prefix: Path
    #: Where programs are built.
    scratch: Path

    def pkg_config(self, *flags: str) -> list[str]:
        found = run("pkg-config", *flags, "aotload", PKG_CONFIG_PATH=self.prefix / "lib/pkgconfig")
        return shlex.split(found)

    def compile(self, source: Path, *flags: object, name: str = "") -> Path:
        program = self.scratch / (name or source.stem)
        ours = [*self.pkg_config("--cflags", "--libs"), f"-Wl,-rpath,{self.prefix}/lib"]
        ours += shlex.split(os.environ.get("LDFLAGS", ""))
        run(*COMPILERS[source.suffix], source, "-o", program, *flags, *ours)
        return program
