"""The subcommand `script`, which runs one of the scripts that come with fairseq."""

from __future__ import annotations

import argparse
import importlib
import runpy
import sys
from typing import Any

from ..compat.python_versions import hashable_dataclasses
from ..compat.speech import examples_folder, offer_examples
from ..files import InputError


def _load_torchaudio() -> None:
    """Its compiled part loads only on the torch that it was built for, and features need none."""
    try:
        importlib.import_module("torchaudio")
    except OSError:
        vars(sys.modules["torchaudio._extension.utils"])["_load_lib"] = lambda _: False
        importlib.import_module("torchaudio")


def _run(args: argparse.Namespace) -> None:
    examples = examples_folder()
    script = examples / args.script
    if not script.is_file():
        raise InputError(
            f"{examples} has no {args.script}; give a script's path within that folder"
        )
    sys.argv = [str(script), *args.arguments]
    sys.path.insert(0, str(script.parent))  # some import their neighbours
    try:
        if b"torchaudio" in script.read_bytes():
            _load_torchaudio()
        offer_examples()
        with hashable_dataclasses():
            runpy.run_path(str(script), run_name="__main__")
    except ModuleNotFoundError as error:
        raise InputError(
            f"{args.script} needs {error.name}; install it, or for speech the extra `speech`"
        ) from None


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("script", help="run a script from fairseq's examples")
    parser.add_argument("script", metavar="SCRIPT", help="such as wav2vec/wav2vec_manifest.py")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    parser.set_defaults(run=_run)
