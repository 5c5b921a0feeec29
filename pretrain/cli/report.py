"""The `report` command."""

from pathlib import Path

from pretrain.cli.flags import parse
from pretrain.config.settings import Section
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.run.folder import RunFolder
from pretrain.run.report.review import review
from pretrain.run.report.words import describe


class ReportSettings(Section):
    """Say whether a run is healthy, in words and a plot. The run may still be going."""

    run: Path
    """The run's --output-dir."""
    plot: Path | None = None
    """The .png, .svg or .pdf file to draw. Default: report.png in the run's folder."""


def main(argv: list[str], group: Group) -> int:
    settings = parse(ReportSettings, argv, prog="report", positional="run")
    folder = RunFolder(settings.run.expanduser())
    path = (settings.plot or folder.path / "report.png").expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {path}: name a .png, .svg or .pdf file")
    group.on_root(lambda: _report(folder, path))
    return 0


def _report(folder: RunFolder, path: Path) -> None:
    found = review(folder)
    print("\n".join(describe(found)), flush=True)
    if not found.steps:
        return
    from pretrain.run.report.plot import draw  # after the words, which need not wait for matplotlib

    try:
        draw(found, path)
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror}): name another place with --plot") from None
    print(f"\nThe plot is in {path}", flush=True)
