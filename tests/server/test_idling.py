"""Learning while idle: the process gives way and ends with the server, and a swap changes no reply."""

import asyncio
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from threading import Event
from types import SimpleNamespace

import psutil
import pytest
from learning_in_use import learn_briefly, prompts, shelf_of, use
from servers import serving, until

from outrider.cli.main import main
from outrider.drafters import learned
from outrider.engine.config import EngineConfig
from outrider.engine.loading import resolve
from outrider.server import idling
from outrider.server.catalog import Catalog
from outrider.server.pool import ModelPool

QUICK = {"_BEGIN_AFTER": 0.1, "_RESUME_AFTER": 0.05, "_LOOK_EVERY": 0.02}
SETUP = f"""from outrider.server import idling; vars(idling).update({QUICK})
from outrider.drafters import learned; learned._LEAST_NEWS = 100"""
WAITS = "import sys; sys.stdin.read()"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))


def reply(server):
    body = {"prompt": prompts([900])[0], "max_tokens": 30, "temperature": 0.8, "seed": 1, "logprobs": 2}
    status, answer = server.ask("/v1/completions", body | {"ignore_eos": True})
    assert status == 200, answer
    return answer["choices"]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.heavy
@pytest.mark.parametrize("on_device", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_running_server_takes_up_a_drafter_and_forgets_it_and_no_reply_changes(tiny_llama, on_device):
    without_learner = f"{SETUP}\nimport outrider.extras; outrider.extras.has_extra = lambda extra: False"
    without_learner += f"\nfrom outrider.server.catalog import Model; Model.on_device = {on_device}"
    with serving(tiny_llama, "--remember", "--draft-tokens", 3, setup=without_learner) as server:
        expected, pool, done = reply(server), ThreadPoolExecutor(1), Event()

        def keep_asking():
            while not done.wait(0.08):
                assert reply(server) == expected

        use(tiny_llama)
        asking = pool.submit(keep_asking)
        try:
            learn_briefly(tiny_llama)
            gain = learned.gain_of(shelf_of(tiny_llama).drafters()[0]).speed_up
            server.wait_for("learned_speed_up", gain)
            assert gain != 1 and reply(server) == expected
            with pytest.raises(SystemExit):
                main(["cache", "clear"])
            server.wait_for("learned_speed_up", 1)
        finally:
            done.set()
        asking.result()
        assert reply(server) == expected and server.metric("model_unloads_total") == 2 * on_device
        until(lambda: on_device or "now has the drafter recycle" in server.log.read_text())


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere it relies on the signal to an orphaned group.")
def test_the_learner_is_suspended_by_a_request_and_even_then_dies_with_the_server(tiny_llama):
    use(tiny_llama)
    with serving(tiny_llama, "--remember", setup=f"{SETUP}\nidling._RESUME_AFTER = 0.5") as server:
        server.wait_for("learning", 1)
        [learner] = psutil.Process(server.process.pid).children()
        until(lambda: learner.nice() == 19)
        held = server.send("/v1/completions", {"prompt": [5], "max_tokens": 500, "n": 32, "ignore_eos": True})
        until(lambda: learner.status() == psutil.STATUS_STOPPED)
        server.process.kill()
        held.close()
        until(lambda: has_ended(learner))


@pytest.mark.slow
def test_an_idle_server_learns_once_from_the_same_traffic(tiny_llama):
    # Beside other tests, the lowest priority would never get a turn.
    script = "import os; os.nice = int; from outrider.training.background import main; main()"
    setup = f"{SETUP}\nidling._LEAST_MINUTES = 0.2\nfrom outrider.cli import serve"
    setup += f"\nserve._LEARNER[2:] = '-c', {script!r}"
    with serving(tiny_llama, "--remember", setup=setup) as server:
        body = {"prompt": prompts(range(48)), "max_tokens": 24, "ignore_eos": True}
        assert server.ask("/v1/completions", body)[0] == 200
        until(lambda: "has ended" in server.log.read_text() or "has failed" in server.log.read_text())
        assert "held-out prompts" in server.log.read_text()
        assert not shelf_of(tiny_llama).has_news()


@pytest.fixture
def idle_server(tiny_llama, monkeypatch):
    """A pool with no sockets, which has traffic to learn from, and whose learner runs a script."""
    for name, value in QUICK.items():
        monkeypatch.setattr(idling, name, value / 10)
    monkeypatch.setattr(learned, "_LEAST_NEWS", 100)
    monkeypatch.setattr(psutil, "sensors_battery", lambda: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    for prompt in prompts(range(48)):
        shelf_of(tiny_llama).traffic.add(prompt, [5] * 8, -1, 0)

    @asynccontextmanager
    async def start(script, **options):
        config = EngineConfig(tiny_llama, **{"remember": True, "threads": 1, "kv_memory": "8MiB"} | options)
        catalog = Catalog(info := resolve(config), config)
        (pool := ModelPool(catalog.default, None, None)).start_with(info)
        watcher = idling.Idling(pool, catalog.models, [sys.executable, "-S", "-c", script])
        task = asyncio.create_task(watcher.run())
        yield pool, catalog.default, watcher
        task.cancel()
        await asyncio.wait([task])
        pool.close()

    return start


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


async def learner_of(model, watcher):
    await eventually(lambda: model.learning)
    return psutil.Process(watcher._learner[1].pid)


@pytest.mark.heavy
def test_it_waits_for_requests_and_for_mains_power_and_ends_at_a_shutdown(idle_server, monkeypatch):
    def plugged(state):
        monkeypatch.setattr(psutil, "sensors_battery", lambda: SimpleNamespace(power_plugged=state))

    async def run():
        plugged(False)
        async with idle_server(WAITS) as (pool, model, watcher):
            await asyncio.sleep(0.1)
            assert not watcher._attempt
            plugged(True)
            learner = await learner_of(model, watcher)
            with pool.hold(model):
                assert not model.learning
                await eventually(lambda: learner.status() == psutil.STATUS_STOPPED)
                await asyncio.sleep(0.05)
                assert learner.status() == psutil.STATUS_STOPPED
            await eventually(lambda: learner.status() != psutil.STATUS_STOPPED)
            plugged(False)
            await eventually(lambda: learner.status() == psutil.STATUS_STOPPED)
        assert has_ended(learner)

    asyncio.run(run())


@pytest.mark.heavy
def test_it_is_ended_for_a_load_and_begins_again_but_not_soon_after_memory_ran_short(idle_server, monkeypatch, caplog):
    async def run():
        async with idle_server(WAITS) as (pool, model, watcher):
            first = await learner_of(model, watcher)
            pool.on_load()
            await eventually(lambda: has_ended(first) and watcher._learner and watcher._learner[1].pid != first.pid)
            second = await learner_of(model, watcher)
            with monkeypatch.context() as patch:
                patch.setattr(idling, "available_memory", lambda: 1000)
                await eventually(lambda: has_ended(second) and not model.learning)
            await asyncio.sleep(0.1)

    asyncio.run(run())
    assert (caplog.text.count("Learning from"), caplog.text.count("memory is short")) == (2, 1)
    assert "failed" not in caplog.text


@pytest.mark.heavy
def test_a_failure_is_logged_and_not_repeated_at_once(idle_server, caplog, tiny_llama):
    async def run():
        async with idle_server("import sys; sys.exit(input())"):
            await eventually(lambda: "has failed" in caplog.text)
            await asyncio.sleep(0.1)

    asyncio.run(run())
    [failure] = [message for message in caplog.messages if "has failed" in message]
    job = json.loads(failure.partition("has failed. ")[2])
    assert EngineConfig(**job["config"]).model == os.fspath(tiny_llama)


@pytest.mark.heavy
@pytest.mark.parametrize("options", [{"remember": False}, {"drafter": "recycle"}, {"draft_tokens": 0}])
def test_only_auto_under_remember_learns(idle_server, options):
    async def run():
        async with idle_server(WAITS, **options) as (*_, watcher):
            await asyncio.sleep(0.1)
            assert not watcher._attempt

    asyncio.run(run())
