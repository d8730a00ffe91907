"""The `seqloom plot` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import seqloom
from seqloom.launch.cli.options import Config, Overrides
from seqloom.utils.errors import SeqloomError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

plot = typer.Typer(help="Draw curves, a schedule, positions, masks or attention.", no_args_is_help=True)

Picture = Annotated[Path, Option("--output", "-o", help="A .png, .svg or .pdf file.")]


@plot.command()
def curves(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders.")],
    metric: Annotated[list[str] | None, Option(help="Such as valid/chrf. May be repeated.")] = None,
    output: Picture = Path("curves.png"),
) -> None:
    """The metrics of one or more runs."""
    from seqloom.diagnostics.run_plots import draw_curves

    _save(draw_curves(runs, metric), output)


@plot.command()
def schedule(config: Config, overrides: Overrides = None, output: Picture = Path("schedule.png")) -> None:
    """The learning rate at each update."""
    from seqloom.config import load_config
    from seqloom.diagnostics.run_plots import draw_schedule

    _save(draw_schedule(load_config(config, overrides or ())), output)


@plot.command()
def positions(
    config: Annotated[str, Argument(metavar="CONFIG|MODEL", help="A model shows the table that it learned.")],
    overrides: Overrides = None,
    output: Picture = Path("positions.png"),
) -> None:
    """The positional encoding."""
    from seqloom.config import load_config
    from seqloom.diagnostics.model_plots import draw_positions
    from seqloom.model.positions import PositionalEncoding

    if Path(config).is_dir():
        model = seqloom.load(config, "cpu").model
        _save(draw_positions(model.stacks[0].positions, model.max_length), output)
    else:
        settings = load_config(config, overrides or ())
        length = settings.data.max_length
        _save(draw_positions(PositionalEncoding(settings.model, length), length), output)


@plot.command()
def masks(output: Picture = Path("masks.png")) -> None:
    """Which tokens of a packed batch see which, measured through the real attention."""
    from seqloom.diagnostics.model_plots import draw_masks

    _save(draw_masks(), output)


@plot.command()
def attention(
    model: Annotated[str, Argument(metavar="MODEL")],
    sentence: Annotated[str, Argument(metavar="SENTENCE")],
    target: Annotated[str | None, Option(help="Its translation.  [default: the model's]")] = None,
    layer: Annotated[int | None, Option(min=1, help="Show this layer's heads.  [default: each layer's mean]")] = None,
    output: Picture = Path("attention.png"),
) -> None:
    """Where in a sentence each token of its translation looks."""
    from seqloom.diagnostics.model_plots import draw_attention

    _save(draw_attention(seqloom.load(model, task="translate").attention(sentence, target), layer), output)


def _save(figure: "Figure", path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise SeqloomError(f"{path}: the name must end in .png, .svg, .pdf or .jpg")
    figure.savefig(path)
    print(path)
