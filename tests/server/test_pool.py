"""The pool's rules, with loads that are only pretended."""

import asyncio
import math
import random
from types import SimpleNamespace

import pytest

from outrider import InputError
from outrider.engine.config import EngineConfig
from outrider.server import pool as pool_module
from outrider.server.catalog import Model
from outrider.server.pool import ModelPool, divide_memory


class Pretended(ModelPool):
    """One model for each size, named a, b, c and so on."""

    def __init__(self, sizes, budget):
        self.models = [Model(chr(97 + i), EngineConfig(), None, size, memory=size) for i, size in enumerate(sizes)]
        self.events, self.missing, self.damaged, self.peak = [], set(), set(), 0
        super().__init__(self.models[0], budget, None)

    async def _off_loop(self, model, work):
        await asyncio.sleep(0)
        if work is not pool_module._return_memory:
            work()

    def _check(self, model):
        if model in self.missing:
            raise InputError("It has gone.")

    def _load_again(self, model):
        if model in self.damaged:
            raise MemoryError
        self.events.append(f"+{model.name}")
        model.driver = SimpleNamespace(close=lambda: self.events.append(f"-{model.name}"))
        self.peak = max(self.peak, sum(each.memory for each in self.models if each.loaded))

    async def use(self, model, until=None, keep_alive=None):
        with self.hold(model, keep_alive) as hold:
            if error := await asyncio.shield(hold):
                return error
            driver = model.driver
            await (until() if until else asyncio.sleep(0))
            assert driver and model.driver is driver
        return None

    def play(self, script):
        async def main():
            worker = SimpleNamespace(between_passes=lambda work: asyncio.sleep(0), forget=lambda model: None)
            running = asyncio.create_task(self.run(worker))
            await asyncio.wait_for(script(*self.models), 30)
            await steps()
            assert not running.done()

        asyncio.run(main())
        return " ".join(self.events)


async def steps(count=30):
    for _ in range(count):
        await asyncio.sleep(0)


def test_many_requests_load_a_model_once_and_the_least_recently_used_gives_way():
    pool = Pretended([1, 1, 1], 2)

    async def script(a, b, c):
        await asyncio.gather(*(pool.use(a) for _ in range(5)))
        for model in (b, a, c):
            await pool.use(model)

    assert pool.play(script) == "+a +b -b +c"


def test_an_idle_model_goes_before_an_older_busy_one_and_none_goes_in_vain():
    pool = Pretended([4, 1, 4, 4], 9)

    async def script(busy, small, idle, new):
        done = asyncio.Event()
        long = asyncio.create_task(pool.use(busy, done.wait))
        await steps()
        for model in (small, idle, new):
            await pool.use(model)
        done.set()
        await long

    assert pool.play(script) == "+a +b +c -c +d"


async def queued(pool, a, b):
    """A request that holds `a` until the event is set, and behind it one for `b` and another for `a`."""
    done, tasks = asyncio.Event(), []
    for use in (pool.use(a, done.wait), pool.use(b), pool.use(a)):
        tasks.append(asyncio.create_task(use))
        await steps()
    return done, tasks


def test_a_model_that_must_make_room_finishes_its_requests_and_takes_no_more():
    pool = Pretended([1, 1], 1)

    async def script(a, b):
        done, tasks = await queued(pool, a, b)
        assert pool.events == ["+a"] and not any(task.done() for task in tasks)
        done.set()
        await asyncio.gather(*tasks)

    assert pool.play(script) == "+a -a +b -b +a"


def test_nothing_gives_way_to_a_request_that_has_left():
    pool = Pretended([1, 1], 1)

    async def script(a, b):
        done, tasks = await queued(pool, a, b)
        tasks[1].cancel()
        await tasks[2]
        done.set()
        await tasks[0]

    assert pool.play(script) == "+a"


def test_a_failed_load_fails_only_its_own_requests_and_is_tried_again():
    pool = Pretended([1, 1, 1], 1)

    async def script(a, b, c):
        pool.missing, pool.damaged = {b}, {c}
        await pool.use(a)
        errors = await asyncio.gather(pool.use(b), pool.use(b), pool.use(a))
        assert [error and error.message for error in errors] == ["b cannot be loaded. It has gone."] * 2 + [None]
        assert a.loaded
        assert (await pool.use(c)).message == "c cannot be loaded. Memory ran out."
        pool.damaged.clear()
        assert await pool.use(c) is None

    assert pool.play(script) == "+a -a +c"


def test_a_failure_in_unloading_stops_no_later_load():
    pool = Pretended([1, 1], 1)

    async def script(a, b):
        await pool.use(a)
        pool._worker.between_passes = a.driver.close = None
        assert await pool.use(b) is None

    assert pool.play(script) == "+a +b"


def test_keep_alive_counts_from_the_last_use():
    pool = Pretended([1, 1, 1, 1], 4)

    async def script(a, b, c, d):
        await asyncio.gather(pool.use(a), pool.use(b), pool.use(c, keep_alive=-1))
        assert [model.expires_at is None for model in (a, b, c)] == [True, False, True]
        await asyncio.gather(pool.use(d, keep_alive=0), pool.use(d, steps))
        await pool.use(b, keep_alive=0.01)
        while b.loaded:
            await asyncio.sleep(0.01)
        await pool.use(c, keep_alive=math.nan)

    assert pool.play(script) == "+a +b +c +d -d -b"


@pytest.mark.parametrize("seed", range(8))
def test_under_endless_load_every_client_is_served_within_the_budget(seed):
    rng = random.Random(seed)
    pool, served = Pretended([rng.randint(1, 6) for _ in range(6)], 9), [0] * 18

    async def client(number, model):
        """Three for each model overlap, so that it is seldom idle by chance. None stops before all have been served."""
        while min(served) < 5:
            assert await pool.use(model, lambda: steps(rng.randint(1, 9)), rng.choice([None, None, 0])) is None
            served[number] += 1

    pool.play(lambda *models: asyncio.gather(*(client(n, models[n % 6]) for n in range(18))))
    assert pool.peak <= 9


@pytest.mark.parametrize(
    ("weights", "all_at_once", "kv_memory", "memory"),
    [
        ([10] * 5, True, None, [20] * 5),
        ([10] * 5, False, None, [35] * 5),
        ([40, 90], True, None, [65, 100]),
        ([40, 90], True, 3, [43, 93]),
    ],
)
def test_the_division_of_memory(weights, all_at_once, kv_memory, memory):
    models = [Model("m", EngineConfig(kv_memory=kv_memory), None, size) for size in weights]
    divide_memory(models, 100, all_at_once=all_at_once)
    assert [model.memory for model in models] == memory


def test_the_cache_has_what_the_real_weights_leave_of_a_models_part():
    config = EngineConfig(memory_limit=160)
    assert [config.cache_bytes(*sizes) for sizes in ((100, 999), (100, 20), (200, 999))] == [60, 20, 10]
