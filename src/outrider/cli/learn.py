"""`outrider learn`."""

from typing import Annotated

from typer import Option

from outrider.cli.interrupts import cleaning_up_on_termination
from outrider.cli.options import MODEL_HELP, Threads, read_adapters
from outrider.cli.output import note, write
from outrider.engine.config import EngineConfig, real
from outrider.extras import require_extra
from outrider.text.terminal import printable


def learn(
    *,
    model: Annotated[
        str | None, Option("--model", "-m", metavar="M", help=f"{MODEL_HELP} By default, that of generate.")
    ] = None,
    minutes: Annotated[float, Option(metavar="N", help="The time budget. With little to learn, it ends sooner.")] = 10,
    precision: Annotated[str, Option(metavar="P", help="Of the target, as it is served.")] = "auto",
    lora: Annotated[
        list[str] | None, Option(metavar="[NAME=]DIR", help="The PEFT adapters that it is served with, in order.")
    ] = None,
    threads: Threads = None,
) -> None:
    real("--minutes", minutes, 0, 1e6, above=True)
    config = EngineConfig(model, precision=precision, lora=read_adapters(lora or ()), threads=threads)
    require_extra("train", "Learning")
    from outrider.training import learning

    with cleaning_up_on_termination():
        write(printable(learning.learn(config, minutes, note)) + "\n")
