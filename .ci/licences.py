"""licences.py PACKAGE...: prints the licences of all that Cargo compiles into those packages."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

NOTICE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], text=True)


def notices_in(crate: Path) -> list[str]:
    files = (it for it in sorted(crate.rglob("*")) if it.is_file() and it.suffix != ".rs")
    return [it.read_text(errors="replace").strip() for it in files if NOTICE.match(it.name)]


def main(packages: list[str]) -> None:
    chosen = [f"--package={name}" for name in packages]
    tree = cargo("tree", "--edges=normal,no-proc-macro", "--prefix=none", *chosen)
    used = {tuple(line.split()[:2]) for line in tree.splitlines()}
    metadata = cargo("metadata", "--format-version=1", "--filter-platform=x86_64-unknown-linux-gnu")
    print("aotload contains Rust's standard library (MIT OR Apache-2.0), and these crates.\n")
    crates_of = defaultdict(list)
    for crate in json.loads(metadata)["packages"]:
        if crate["source"] and (crate["name"], f"v{crate['version']}") in used:
            name = f"{crate['name']} {crate['version']}"
            notices = notices_in(Path(crate["manifest_path"]).parent)
            if not notices and not crate["license"]:
                sys.exit(f"{name} states no licence")
            print(name, f"({crate['license'] or 'see below'})", crate["repository"] or "")
            for notice in dict.fromkeys(notices):
                crates_of[notice].append(name)
    for notice, names in crates_of.items():
        print(f"\n{'=' * 80}\n{', '.join(names)}\n\n{notice}")


if __name__ == "__main__":
    main(sys.argv[1:])
