"""Search the installed fairseq for what Python, NumPy and torch have removed or changed.

Fails on a finding that `findings.py` does not account for.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tests.sweep import narrow_integers
from tests.sweep.findings import KNOWN

RUFF = "ruff check --isolated --preview --select NPY001,NPY003,NPY201,F821 --output-format concise"
# The newest Python has removed the most.
MYPY = "mypy --config-file= --check-untyped-defs --python-version 3.13 fairseq fairseq_cli"
# fairseq was never written for a type checker, so only what names a missing interface counts.
TELLING = re.compile(
    r'Module ("\S+" )?has no attr|Unexpected keyword|Too many arg|Task" has no attribute "args"'
    rf'|module named "(torch|numpy|pyarrow|{"|".join(sys.stdlib_module_names)})[."]'
)


def lines_of(command, folder):
    words = [sys.executable, "-m", *command.split()]
    result = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if result.returncode > 1:
        sys.exit(result.stdout + result.stderr)
    return [line for line in result.stdout.splitlines() if re.match(r"\S+\.py:\d", line)]


def findings(folder):
    yield from lines_of(RUFF, folder)
    # Scripts, which no console command reaches and which a type checker cannot take as a package.
    shutil.rmtree(folder / "fairseq/examples", ignore_errors=True)
    yield from filter(TELLING.search, lines_of(MYPY, folder))
    for path in sorted(folder.rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        for line in narrow_integers.find(source):
            text = source.splitlines()[line - 1].strip()
            yield f"{path.relative_to(folder)}:{line}: narrow: {text}"


def main():
    with tempfile.TemporaryDirectory() as folder:
        # A copy, since mypy reports nothing in site-packages.
        for package in ("fairseq", "fairseq_cli"):
            shutil.copytree(Path(find_spec(package).origin).parent, Path(folder, package))
        found = list(findings(Path(folder)))
    for verdict, pattern in KNOWN:
        covered = [line for line in found if re.search(pattern, line)]
        found = [line for line in found if line not in covered]
        print(f"{len(covered):3} {verdict}")
    sys.exit("\n".join(["Not accounted for:", *found]) if found else 0)


if __name__ == "__main__":
    main()
