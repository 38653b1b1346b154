"""Gather the wheels that a node with no network lacks, for the Python that runs this.

It imports nothing but the standard library, since that Python may have nothing else.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "offline-bundle" / f"{sysconfig.get_python_version()}-{sysconfig.get_platform()}"


def gather(folder: Path = FOLDER) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent) as scratch:
        venv.create(scratch, with_pip=True)
        pip, wheels = [f"{scratch}/bin/python", "-m", "pip", "-q"], Path(scratch, "wheels")
        subprocess.run([*pip, "install", "--upgrade", "pip"], check=True)
        wanted = str(Path(__file__).with_suffix(".txt"))
        subprocess.run([*pip, "wheel", "--no-deps", "-r", wanted, "-w", str(wheels)], check=True)
        shutil.rmtree(folder, ignore_errors=True)
        wheels.rename(folder)
    sizes = [wheel.stat().st_size for wheel in folder.iterdir()]
    print(f"{folder} has {len(sizes)} wheels, {sum(sizes) / 1e6:.0f} MB in all.")


def unpack(into: Path, folder: Path = FOLDER) -> bool:
    """Whether there is a bundle for this Python. `into` then belongs on its path."""
    wheels = list(folder.glob("*.whl"))
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(into)
    return bool(wheels)


if __name__ == "__main__":
    try:
        gather()
    except subprocess.CalledProcessError:
        sys.exit("pip failed. The bundle needs a package index, a C++ compiler and Python.h.")
