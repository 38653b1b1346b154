"""`make check-installs`: run the manual's install commands outside the checkout, and then train.

It needs the network, gigabytes of disk and the Pythons below, so it is no part of `make test`.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support.commands import ROOT, TRAINING, TRANSFORMER


class Case(NamedTuple):
    python: str
    installer: str
    source: str
    torch: str | None = "2.13.0"
    fairseq: str | None = None
    """What a fairseq that is there beforehand, with Hydra 1.0, calls itself."""


CASES = {
    "old-torch": Case("3.10", "uv", "wheel", torch="2.4.1"),
    "fresh": Case("3.11", "uv", "git", torch=None),
    "checkout": Case("3.11", "uv", "checkout"),
    "release": Case("3.11", "uv", "checkout", fairseq="0.12.2"),
    "own-fairseq": Case("3.11", "uv", "wheel", fairseq="1.0.0a0+afc77bd"),
    "old-name": Case("3.11", "uv", "git", fairseq="0.10.2"),
    "pip-fresh": Case("3.11", "pip", "checkout"),
    "pip-wheel": Case("3.11", "pip", "wheel", fairseq="0.12.2"),
    "pip-git": Case("3.11", "pip", "git", fairseq="1.0.0a0+afc77bd"),
    "3.12": Case("3.12", "uv", "sdist"),
    "3.13": Case("3.13", "uv", "git"),
    "3.14": Case("3.14", "uv", "wheel"),
}
OLD_HYDRA = "hydra-core==1.0.7 omegaconf==2.0.6 antlr4-python3-runtime==4.8"
# Not `python -m uv`, which would install into the environment of that Python.
UV = Path(sys.executable).with_name("uv")


def manual_commands(installer):
    """The one that installs us, and then one with the extras that `check` needs."""
    (first,) = re.findall(
        rf"(?m)^{installer} install \. .*", (ROOT / "docs/install.md").read_text()
    )
    return [first, f'{installer} install ".[speech]"']


def from_source(command, url):
    """The manual installs a checkout, `.`, and says that a wheel or a URL can take its place."""
    if not url.startswith("/"):
        command = re.sub(r' "?\.(\[.*\])?"?( |$)', rf' "fairseq-ext\1 @ {url}"\2', command)
    command = command.replace("uv pip", f"{UV} pip")
    return f"cd {url} && {command}" if url.startswith("/") else command


def shell(command, folder, env=None):
    own = {"PATH": f"{env}/bin:{os.environ['PATH']}", "VIRTUAL_ENV": str(env)} if env else {}
    result = subprocess.run(
        command, shell=True, cwd=folder, env=os.environ | own, capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError(f"{command}\n{result.stdout[-2000:]}{result.stderr[-3000:]}")
    return result.stdout


def rename_fairseq(env, version):
    (info,) = env.glob("lib/*/site-packages/fairseq-*.dist-info")
    metadata = info / "METADATA"
    text = metadata.read_text().replace("Version: 0.12.2", f"Version: {version}")
    metadata.unlink()  # it may be a link into uv's cache
    metadata.write_text(text)
    info.rename(info.with_name(f"fairseq-{version}.dist-info"))


def install(case, url, env, run):
    run(f"{UV} venv --python {case.python} {env}")
    run(f"{UV} pip install pip {f'torch=={case.torch}' if case.torch else ''}")
    if case.fairseq:
        run(f"{UV} pip install --no-deps fairseq {OLD_HYDRA}")
        rename_fairseq(env, case.fairseq)

    def installed():
        return set(run(f"{UV} pip freeze").splitlines())

    before = installed()
    command, with_extras = manual_commands("uv pip" if case.installer == "uv" else "pip")
    run(from_source(command, url))
    once = installed()
    run(from_source(command, url))
    assert installed() == once, "a second install changed something"
    assert case.fairseq or "fairseq==0.12.2" in once
    run("fairseq-ext doctor")
    run(from_source(with_extras, url))
    assert not (replaced := before - installed()), f"installing replaced {replaced}"


def check(case, url, folder):
    env = folder / "env"

    def run(command):
        return shell(command, folder, env)

    install(case, url, env, run)
    (folder / "text.a").write_text("a b c\nc b\n" * 8)
    (folder / "text.b").write_text("x y\nz y x\n" * 8)
    train = (
        f"fairseq-train bin {TRAINING} {TRANSFORMER} --criterion label_smoothed_cross_entropy_r3f"
    )
    run(
        "fairseq-preprocess -s a -t b --trainpref text --validpref text --testpref text "
        "--destdir bin --workers 2"
    )
    own = '--user-dir "$(fairseq-ext user-dir)"'
    assert "symm_kl" in run(f"{train} {own} --max-update 3 --num-workers 1")
    assert "H-0" in run(
        "fairseq-generate bin --path checkpoints/checkpoint_last.pt --max-len-b 3 --cpu"
    )
    assert "head is fused" in run(
        "fairseq-hydra-train --config-name fused_label_smoothed_cross_entropy task.data=$PWD/bin "
        "optimization.max_update=1 checkpoint.no_save=true checkpoint.save_dir=hydra"
    )
    noise = "import numpy, soundfile; soundfile.write('a.wav', numpy.random.rand(8000), 8000)"
    (folder / "clips.csv").write_text("path,sentence\n" + "a.wav,Grüß dich!\n" * 4)
    run(f'python -c "{noise}"')
    command = run("fairseq-ext prepare --train clips.csv --audio-column path --output speech")
    assert "wer" in run(f"{command.strip()} --max-update 2")

    run(
        f"{UV} pip uninstall fairseq-ext"
        if case.installer == "uv"
        else "pip uninstall -y fairseq-ext"
    )
    left = [
        path
        for path in env.rglob("*fairseq[-_]ext*")
        if path.suffix != ".pyc" or case.installer == "pip"
    ]
    assert not left, f"uninstalling left {left}"
    if case.torch == "2.4.1":
        # Plain fairseq starts here, so a checkout that is not installed must work too.
        assert "symm_kl" in run(f"{train} --user-dir {ROOT / 'fairseq_ext'} --max-update 5")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(CASES))
    names, failures = parser.parse_args().names or list(CASES), 0
    with tempfile.TemporaryDirectory() as scratch:
        scratch = Path(scratch)
        shell(f"git clone -q {ROOT} source && {UV} build source --out-dir dist", scratch)
        urls = {
            "checkout": str(scratch / "source"),
            "wheel": next(scratch.glob("dist/*.whl")).as_uri(),
            "sdist": next(scratch.glob("dist/*.tar.gz")).as_uri(),
            "git": f"git+{(scratch / 'source').as_uri()}",
        }
        for name in names:
            (scratch / name).mkdir()
            try:
                check(CASES[name], urls[CASES[name].source], scratch / name)
                print("passed", name, *CASES[name], flush=True)
            except (RuntimeError, AssertionError) as error:
                failures += 1
                print("FAILED", name, *CASES[name], f"\n{error}", flush=True)
            shutil.rmtree(scratch / name)
    return failures


if __name__ == "__main__":
    sys.exit(main())
