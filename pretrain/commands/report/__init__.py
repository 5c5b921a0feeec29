"""The `report` command: one run's health or several runs' curves, as text and a plot. It needs no torch."""

from pathlib import Path

from pydantic import Field

from pretrain.cli.flags import Usage, parse
from pretrain.cli.process import show
from pretrain.commands.report.review import review
from pretrain.commands.report.side_by_side import side_by_side
from pretrain.commands.report.words import describe
from pretrain.config.section import Section
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.store.run_folder import RunFolder

USAGE = Usage("report", positional="run")


class ReportSettings(Section):
    """Say whether a run is healthy, in words and a plot, or set several side by side. They may still be going."""

    run: tuple[Path, ...] = Field(max_length=100)
    """The run's --output-dir. Several runs are overlaid."""
    plot: Path | None = None
    """The .png, .svg or .pdf file to draw. Default: report.png in the run's folder, or overlay.png in the first's."""


def main(argv: list[str], group: Group) -> int:
    settings = parse(ReportSettings, argv, USAGE)
    folders = [RunFolder(path.expanduser()) for path in dict.fromkeys(settings.run)]
    path = (settings.plot or folders[0].path / ("overlay.png" if folders[1:] else "report.png")).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {path}: name a .png, .svg or .pdf file")
    group.on_root(lambda: _report(folders, path))
    return 0


def _report(folders: list[RunFolder], path: Path) -> None:
    reviews = [review(folder) for folder in folders]
    show("\n".join(side_by_side(reviews) if reviews[1:] else describe(reviews[0])))
    if not any(each.steps for each in reviews):
        return
    from pretrain.commands.report.overlay import overlay
    from pretrain.commands.report.plot import draw

    try:
        if reviews[1:]:
            overlay(reviews, path)
        else:
            draw(reviews[0], path)
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror}): name another place with --plot") from None
    show(f"\nThe plot is in {path}")
