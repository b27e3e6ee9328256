"""`outrider pull`."""

from typing import Annotated

from typer import Argument, Option

from outrider.checkpoints import open_checkpoint
from outrider.checkpoints.names import update_download
from outrider.cli.options import Threads
from outrider.cli.output import hint_at_a_better_drafter, note, write
from outrider.drafters.records import forget_failure
from outrider.engine.config import EngineConfig
from outrider.engine.loading import load, resolve
from outrider.errors import InputError
from outrider.text.terminal import printable


def pull(
    model: Annotated[str, Argument(metavar="MODEL", help="Any name that --model takes, but for FILE.pte.")],
    *,
    drafter: Annotated[str, Option(metavar="D", help="auto, none, or a drafter's name.")] = "auto",
    precision: Annotated[str, Option(metavar="P", help="auto, int8, int4, bfloat16 or float32.")] = "auto",
    drafter_precision: Annotated[str, Option(metavar="P", help="The same for the drafter.")] = "auto",
    threads: Threads = None,
) -> None:
    config = EngineConfig(
        model, drafter, precision=precision, drafter_precision=drafter_precision, threads=threads, concurrency=1
    )
    try:
        update_download(model)
    except InputError as error:
        note(f"Warning: cannot look for a newer version. {error}")
    forget_failure(open_checkpoint(model))
    driver = load(resolve(config))
    hint_at_a_better_drafter(driver)
    write(printable(f"{driver.name} is ready: {driver.precision}, drafter {driver.drafter_name}.\n"))
