"""Puts the compiled module and the `aotload` command into the wheel.

AOTLOAD_BUILT names a folder of Cargo's that has both already. Otherwise they are built here, with
the profile in AOTLOAD_PROFILE. AOTLOAD_PLATFORM is the wheel's platform tag.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def build(package: Path) -> Path:
    """Gives the folder that has the results."""
    if not shutil.which("cargo"):
        raise SystemExit("building aotload needs Rust's cargo. A release's wheel does not")
    command = ["cargo", "build", "--locked", "--message-format=json-render-diagnostics"]
    command += ["--package=aotload-cli", "--package=aotload-python"]
    command += ["--profile", os.environ.get("AOTLOAD_PROFILE", "release")]
    environment = os.environ | {"PYO3_BUILD_EXTENSION_MODULE": "1"}
    lines = subprocess.check_output(command, cwd=package, env=environment).splitlines()
    programs = (json.loads(line).get("executable") for line in lines)
    return Path(next(filter(None, programs))).parent


class CompiledParts(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("aotload has no editable install: leave out -e")
        built = Path(os.environ.get("AOTLOAD_BUILT") or build(Path(self.root))).resolve()
        self.scratch = tempfile.TemporaryDirectory()

        def stripped(name: str) -> str:
            copy = f"{self.scratch.name}/{name}"
            subprocess.run(["strip", "--strip-unneeded", "-o", copy, built / name], check=True)
            return copy

        build_data["force_include"][stripped("lib_native.so")] = "aotload/_native.abi3.so"
        build_data["shared_scripts"][stripped("aotload")] = "aotload"
        if (licences := built / "THIRD-PARTY-LICENSES").exists():
            build_data["extra_metadata"][str(licences)] = licences.name
        build_data["pure_python"] = False
        build_data["tag"] = f"cp310-abi3-{os.environ.get('AOTLOAD_PLATFORM', 'linux_x86_64')}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
