"""`outrider serve`."""

import sys
from dataclasses import asdict, dataclass, replace
from ipaddress import ip_address
from typing import Annotated

from typer import Option

from outrider.backends import open_backend
from outrider.cli.options import MODEL_HELP, ModelOptions, SpeculativeConfig
from outrider.cli.output import hint_at_a_better_drafter, note
from outrider.engine.config import real, whole
from outrider.engine.loading import CheckpointInfo, resolve
from outrider.errors import InputError
from outrider.extras import has_extra, require_extra
from outrider.machine import available_memory, parse_size

_CHUNK = 120  # half the usual, since every stream waits for a pass that reads a prompt. A GPU's is soon over.
_KEPT_PREFIXES = 2 << 30  # bytes, so that several chats find their earlier turns
_USUAL_SHARE = 0.8  # of the available memory, for several models. The rest is for requests, and for other programs.
_LEARNER = [sys.executable, "-P", "-m", "outrider.training.background"]


@dataclass(frozen=True)
class ServedModels(ModelOptions):
    model: Annotated[
        list[str] | None,
        Option("--model", "-m", metavar="M", help=f"{MODEL_HELP} Repeatable: the others load when they are named."),
    ] = None  # type: ignore[assignment]


def serve(
    models: ServedModels,
    *,
    all_models: Annotated[
        bool, Option("--all-models", help="Also serve the models on this machine, which outrider list shows.")
    ] = False,
    max_memory: Annotated[
        str | None, Option(metavar="SIZE", help="For the weights and caches of all loaded models, such as 12GiB.")
    ] = None,
    keep_alive: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Unload unused models after this; -1 is never. By default 300."),
    ] = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="0.0.0.0 opens the server to other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="0 takes any free port.")] = 8000,
    api_key: Annotated[str | None, Option(metavar="KEY", envvar="OUTRIDER_API_KEY", help="Require this key.")] = None,
    served_model_name: Annotated[
        list[str] | None, Option(metavar="NAME", help="The first model's name in the API; may hold a *. Repeatable.")
    ] = None,
    speculative_config: Annotated[
        str | None, Option(metavar="JSON", help="vLLM's way to give --drafter and --draft-tokens.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Let web pages from there call the server. Repeatable.")
    ] = None,
    concurrency: Annotated[int, Option(metavar="N", help="Answers in one batch.")] = 32,
    max_queue: Annotated[int, Option(metavar="N", help="Answers that may wait. More get status 429.")] = 256,
    shutdown_timeout: Annotated[float, Option(metavar="SECONDS", help="For running requests after SIGTERM.")] = 30,
) -> None:
    whole("--port", port, 0, 65535)
    whole("--max-queue", max_queue, 0, 65536)
    real("--shutdown-timeout", shutdown_timeout, 0, 86400)
    if keep_alive is not None:
        real("--keep-alive", keep_alive, -1, 1e9)
    budget = None if max_memory is None else parse_size(max_memory)
    first, others = (models.model[0], models.model[1:]) if models.model else (None, [])
    if (others or all_models) and models.tensor_parallel * models.pipeline_parallel > 1:
        raise InputError("Ranks serve one model. Give --model once and no --all-models, or leave the ranks out.")
    if api_key is not None and not (api_key and api_key.isascii() and api_key.isprintable() and " " not in api_key):
        raise InputError("--api-key must be one or more visible ASCII characters. Give such a key, or leave it out.")
    speculation = SpeculativeConfig.read("{}" if speculative_config is None else speculative_config)
    model = replace(ModelOptions(**asdict(models)), model=first)
    options = speculation.applied_to(model).checked(concurrency, named_adapters=True)
    chunk = options.chunk if options.backend_name == "triton" else _CHUNK
    options = replace(options, chunk=chunk, kept_prefixes=_KEPT_PREFIXES)
    require_extra("serve", "The server")
    from outrider.server import app
    from outrider.server.catalog import Catalog, resolve_within
    from outrider.server.guard import Access
    from outrider.server.idling import Idling
    from outrider.server.pool import ModelPool, divide_memory

    with app.bind(host, port) as listener:  # first, so that a port in use is reported before the wait
        address, port = listener.getsockname()[:2]
        access = Access(api_key, [origin.rstrip("/") for origin in allow_origin or ()], ip_address(address).is_loopback)
        if not access.local_only and api_key is None:
            note(f"Warning: anyone who can reach {host} can use this server. Set --api-key.")
        info = (resolve_within if others or all_models else resolve)(options)
        catalog = Catalog(info, options, served_model_name or ())
        for name in others:
            catalog.add(name)
        listed = list(catalog.models)
        if all_models:
            catalog.add_stored(open_backend(options.backend_name, options.device, 1))
        if budget is None and len(catalog.models) > 1:
            room = info.backend.cache_room(0) if isinstance(info, CheckpointInfo) else available_memory()
            budget = int(_USUAL_SHARE * room)
        if budget is not None:
            divide_memory(catalog.models, budget, all_at_once=not all_models)
        pool = ModelPool(catalog.default, budget, keep_alive)
        for each in listed:
            pool.check_fits(each)
        driver = pool.start_with(info)
        speculation.compare(driver.drafter.details["kind"])
        hint_at_a_better_drafter(driver)
        url = f"http://[{address}]:{port}/" if ":" in address else f"http://{address}:{port}/"
        page = f"http://localhost:{port}/" if ip_address(address).is_unspecified else url  # Browsers refuse 0.0.0.0.
        more = f" and {len(catalog.models) - 1} more" if len(catalog.models) > 1 else ""
        ready = f"Serving {catalog.default.name} ({driver.precision}, drafter {driver.drafter_name}){more} at {url}v1"
        ready += f"\nChat with it at {page}"
        capacity = (driver.config.concurrency if len(catalog.models) == 1 else concurrency) + max_queue
        del driver, info  # or the model could never be unloaded
        idling = Idling(pool, catalog.models, _LEARNER if has_extra("train") else None)
        app.serve(catalog, pool, idling, listener, access, capacity, shutdown_timeout, lambda: note(ready))
