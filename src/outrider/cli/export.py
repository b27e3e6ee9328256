"""`outrider export`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from outrider.cli.interrupts import cleaning_up_on_termination
from outrider.cli.options import DEFAULT_MODEL_HELP, MODEL_HELP, read_drafter_options
from outrider.cli.output import note
from outrider.engine.config import EngineConfig
from outrider.extras import require_extra
from outrider.machine import format_size
from outrider.pte.extra import quietly
from outrider.pte.tokenizer_folder import folder_beside


def export(
    *,
    model: Annotated[
        str | None, Option("--model", "-m", metavar="M", help=f"{MODEL_HELP} {DEFAULT_MODEL_HELP}")
    ] = None,
    drafter: Annotated[
        str, Option(metavar="D", help="auto, none, bundled, or an EAGLE-3, DFlash or DSpark drafter.")
    ] = "auto",
    output: Annotated[Path, Option(metavar="FILE.pte", help="The program. Its tokenizer goes in FILE.tokenizer.")],
    precision: Annotated[str, Option(metavar="P", help="auto (int8), int8, int4 or float32.")] = "auto",
    drafter_precision: Annotated[str, Option(metavar="P", help="The same for the drafter.")] = "auto",
    drafter_option: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Correct the drafter's config, as outrider inspect suggests. Repeatable."),
    ] = None,
    max_context: Annotated[
        int | None, Option(metavar="N", help="Positions in the program's caches. By default, up to 2048.")
    ] = None,
) -> None:
    options = EngineConfig(
        model,
        drafter,
        precision=precision,
        drafter_precision=drafter_precision,
        max_context=max_context,
        drafter_options=read_drafter_options(drafter_option or ()),
    )
    require_extra("export", "outrider export")
    started = time.perf_counter()
    with quietly():
        from outrider.export.exporter import export_program

    with cleaning_up_on_termination():
        exported = export_program(options, output, lambda stage: note(f"{stage}..."))
    manifest = exported.manifest
    note(
        f"Wrote {output} in {time.perf_counter() - started:.0f} s: {format_size(output.stat().st_size)} for "
        f"{format_size(exported.weight_bytes)} of weights, {manifest.precision}, {manifest.max_context_len} positions, "
        f"drafter {manifest.drafter_name or 'none'}."
    )
    if manifest.tokenizer_sha256:
        note(f"Its tokenizer is in {folder_beside(output)}. Keep the two together.")
