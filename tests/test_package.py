"""What `pip install .` gives, which an editable install would hide."""

import shutil

from tests.helpers import ROOT, launch


def test_every_file_of_the_package_is_installed(tmp_path):
    source = shutil.copytree(
        ROOT / "pretrain", tmp_path / "pretrain", ignore=shutil.ignore_patterns("__pycache__", ".*")
    )
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    launch("-B", "-c", "import setuptools; setuptools.setup()", "build_py", "--build-lib", "built", cwd=tmp_path)
    written, built = ({p.relative_to(top) for p in top.rglob("*")} for top in (source, tmp_path / "built" / "pretrain"))
    assert written == built
