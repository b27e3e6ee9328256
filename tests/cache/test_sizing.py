import pytest

from outrider import InputError
from outrider.backends import open_backend
from outrider.cache.sizing import Demand, allocate_caches
from outrider.graph.ops import CacheKind, CacheLayout

FULL, SLIDING = CacheKind(2, 16), CacheKind(2, 16, window=32)
BACKEND = open_backend("native", "cpu", 1)
PAGE, TRIPLE_PAGE = (BACKEND.page_bytes(FULL, layers, "float32") for layers in (1, 3))


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr("outrider.backends.memory.memory_for_models", lambda: 1000 * PAGE)


def pages(*layouts, memory=None, weights=0, context=1 << 20, drafter=0):
    layouts, demand = [CacheLayout(counts) for counts in layouts], Demand(sequences=2, context=context, chunk=16)
    caches = allocate_caches(
        [(BACKEND, layout) for layout in layouts],
        "float32",
        demand,
        memory,
        BACKEND.cache_room(weights + drafter),
        drafter,
    )
    return [[group.pool.size for group in cache.groups] for cache in caches]


def test_the_target_and_its_drafter_get_room_for_the_same_tokens_within_the_limit():
    assert pages({FULL: 3}, {FULL: 1}, {}, memory=11 * (TRIPLE_PAGE + PAGE) - 1, context=160) == [[10], [10], []]


@pytest.mark.parametrize("memory", [None, TRIPLE_PAGE, 80 * TRIPLE_PAGE, 1000 * PAGE])
@pytest.mark.parametrize("drafter", [{FULL: 1}, {FULL: 30}, {SLIDING: 2}])
def test_a_drafter_never_shortens_the_longest_sequence(drafter, memory):
    assert pages({FULL: 3}, drafter, memory=memory)[0] == pages({FULL: 3}, memory=memory)[0]


def test_nor_do_its_weights():
    assert pages({FULL: 3}, {FULL: 1}, drafter=200 * PAGE)[0] == pages({FULL: 3})[0]


def test_a_drafter_has_what_the_target_leaves_and_an_eighth_more(monkeypatch):
    monkeypatch.setattr("outrider.cache.sizing._LEAST_OVERDRAFT", 0)
    assert pages({FULL: 1}, {FULL: 1}, memory=80 * PAGE) == [[80], [10]]
    assert pages({FULL: 1}, {FULL: 1}, memory=80 * PAGE, context=60 * 16) == [[60], [30]]


def test_sliding_layers_get_only_what_their_windows_can_use():
    assert pages({FULL: 1, SLIDING: 3}, memory=60 * PAGE + 8 * TRIPLE_PAGE) == [[60, 8]]


def test_the_default_leaves_room_for_the_weights_and_for_other_programs():
    [[count]] = pages({FULL: 1}, weights=500 * PAGE)
    assert 100 < count < 400


def test_the_default_is_no_more_than_the_requests_could_fill():
    assert pages({FULL: 1}, context=160) == [[30]]


@pytest.mark.parametrize(("memory", "cause"), [(PAGE - 1, "cannot hold one page"), (1001 * PAGE, "only .* available")])
def test_a_cache_too_small_or_too_large_is_refused(memory, cause):
    with pytest.raises(InputError, match=cause):
        pages({FULL: 1}, memory=memory)
