"""Virtual environments with other releases of the dependencies. They borrow the torch that is installed here."""

import configparser
import os
import re
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tests.helpers import ROOT, finish, start

BORROWED = ("torch", "pip", "unidic-lite")  # the last is a large dictionary that has no wheel


def pins(*names):
    lines = (line.partition(" #")[0] for line in (ROOT / "requirements.txt").read_text().splitlines())
    return [line for line in lines if line.partition("==")[0] in names]


def lower_bounds():
    """Each requirement of setup.cfg and of its extras, at the oldest release that it admits. torch is left out."""
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    lists = [config["options"]["install_requires"], *config["options.extras_require"].values()]
    lines = filter(None, "\n".join(lists).splitlines())
    return [re.sub(r"^([\w-]+)>=", r"\1==", line) for line in lines if Requirement(line).name != "torch"]


def make_environment(folder, requirements):
    """The path of its Python."""
    venv, borrowed = folder / "venv", folder / "borrowed"
    finish(start([sys.executable, "-m", "venv", "--without-pip", venv]))
    # What a .pth file adds lies outside the environment, so pip counts it as installed and never removes it.
    borrowed.mkdir()
    for path in set().union(*(_installed_with(Requirement(name), set()) for name in BORROWED)):
        (borrowed / path.name).symlink_to(path)
    Path(sysconfig.get_path("purelib", "venv", {"base": venv}), "borrowed.pth").write_text(f"{borrowed}\n")
    python, torch = venv / "bin" / "python", f"torch=={metadata.version('torch')}"
    run(python, "-m", "pip", "install", "-q", "--no-compile", "--only-binary=:all:", torch, *requirements)
    found = run(python, "-c", "import importlib.util; print(importlib.util.find_spec('torch').origin)")
    assert Path(found.strip()).is_relative_to(borrowed)
    return python


def run(python, *arguments):
    """What that Python prints, with this checkout on its path and its own programs, such as mpirun, first."""
    env = {"PYTHONPATH": str(ROOT), "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    return finish(start([python, *arguments], env, cwd=ROOT), timeout=3000)


def _installed_with(requirement, seen):
    """The entries of site-packages that belong to a distribution, or to one that it needs."""
    if requirement in seen:
        return set()
    seen.add(requirement)
    distribution = metadata.distribution(requirement.name)
    tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
    paths = {Path(distribution.locate_file(top)) for top in tops}
    extras = ("", *requirement.extras)  # torch's CUDA builds name their libraries as extras of cuda-toolkit
    for needed in map(Requirement, distribution.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras):
            paths |= _installed_with(needed, seen)
    return paths
