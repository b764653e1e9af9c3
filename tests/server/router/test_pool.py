"""The scheduling, with children that load, stop and die only when a test says so."""

import asyncio
import contextlib
import functools
import math
import random

import pytest

from ferrule.errors import ModelError
from ferrule.server.refusals import Refusal
from ferrule.server.router.pool import Pool


class FakeChild:
    def __init__(self):
        self.loaded, self.died, self.may_exit = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.fault = None
        self.users = 0
        self.doomed = False
        """Whether it may be stopped with requests still open."""

    async def ended(self):
        await self.died.wait()
        return "It crashed."


class World:
    def __init__(self, most, patience=math.inf, slow_exits=False):
        self.pool = Pool(self._launch, most, patience)
        self.most, self.slow_exits = most or math.inf, slow_exits
        self.children, self.launches, self.violations = {}, [], []
        self._tasks = []  # The loop holds them only weakly.

    @contextlib.asynccontextmanager
    async def _launch(self, name):
        if name in self.children or len(self.children) >= self.most:
            self.violations.append(f"{name} was launched beside {[*self.children]}")
        child = self.children[name] = FakeChild()
        self.launches.append(name)
        try:
            await child.loaded.wait()
            if child.fault:
                raise ModelError(child.fault)
            yield child
        finally:
            if child.users and not child.doomed:
                self.violations.append(f"{name} was evicted while busy")
            if self.slow_exits and not child.fault:
                await child.may_exit.wait()
            del self.children[name]

    def request(self, name):
        """Gives its task, which stays open until its `finish` is set."""

        async def run():
            async with self.pool.use(name) as child:
                task.served = True
                child.users += 1
                try:
                    await task.finish.wait()
                finally:
                    child.users -= 1

        task = asyncio.create_task(run())
        task.served, task.finish = False, asyncio.Event()
        self._tasks.append(task)
        return task

    async def load(self, name, fault=None):
        await settle()
        self.children[name].fault = fault
        self.children[name].loaded.set()
        await settle()

    async def serve(self, name):
        request = self.request(name)
        await self.load(name)
        await finish(request)


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


async def finish(request):
    request.finish.set()
    await settle()
    assert request.served and request.done()


def in_a_loop(test):
    return functools.wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


@in_a_loop
async def test_requests_for_one_model_share_one_load():
    world = World(1)
    requests = [world.request("a") for _ in range(3)]
    await settle()
    assert world.pool.status("a") == "loading"
    await world.load("a")
    assert all(request.served for request in requests)
    assert (world.launches, world.pool.status("a")) == (["a"], "loaded")


@in_a_loop
async def test_the_least_recently_used_idle_model_goes():
    world = World(3)
    world.request("busy")
    await world.load("busy")
    for name in "abac":
        await world.serve(name)
    assert {*world.children} == {"busy", "a", "c"}


@in_a_loop
async def test_a_limit_of_zero_is_none():
    world = World(0)
    for name in "abcdef":
        await world.serve(name)
    assert len(world.children) == 6


@in_a_loop
async def test_a_request_that_leaves_during_its_load_lets_the_next_through():
    world = World(1)
    first, second = world.request("a"), world.request("b")
    await settle()
    first.cancel()
    await world.load("b")
    assert second.served and world.pool.status("a") == "unloaded"


@in_a_loop
async def test_a_request_that_leaves_the_queue_loads_nothing():
    world = World(1)
    first, second = world.request("a"), world.request("b")
    await world.load("a")
    second.cancel()
    await finish(first)
    assert (world.launches, world.pool.status("a")) == (["a"], "loaded")


@pytest.mark.parametrize("patience", [0, math.inf])
@in_a_loop
async def test_a_model_serves_all_who_waited_for_its_load_before_it_goes(patience):
    world = World(1, patience)
    early, other, late = map(world.request, "aba")
    await world.load("a")
    await finish(early)
    assert late.served and not other.served
    await finish(late)
    await world.load("b")
    assert other.served


@in_a_loop
async def test_one_request_evicts_one_model():
    world = World(2, slow_exits=True)
    for name in "ab":
        await world.serve(name)
    for name in "ccc":
        world.request(name)
        await settle()
    assert [*map(world.pool.status, "abc")] == ["unloading", "loaded", "unloaded"]
    world.slow_exits = False


@pytest.mark.parametrize(("patience", "overtakes"), [(0, False), (math.inf, True)])
@in_a_loop
async def test_a_busy_model_takes_no_more_once_another_has_waited_too_long(patience, overtakes):
    world = World(1, patience)
    first, other = map(world.request, "ab")
    await world.load("a")
    later = world.request("a")
    await finish(first)
    assert later.served == overtakes
    if overtakes:
        await finish(later)
    await world.load("b")
    await finish(other)
    assert world.launches == (["a", "b"] if overtakes else ["a", "b", "a"])


@in_a_loop
async def test_a_failed_load_is_told_to_all_who_waited_and_may_be_tried_again():
    world = World(1)
    *failed, other = map(world.request, "aab")
    await world.load("a", fault="It is cut short.")
    assert {x.exception().message for x in failed} == {"a failed to load: It is cut short."}
    assert world.pool.failures == {"a": "It is cut short."}
    await world.load("b")
    await finish(other)
    await world.serve("a")
    assert not world.pool.failures


@in_a_loop
async def test_unloading_refuses_those_who_wait():
    world = World(1)
    requests = [*map(world.request, "ab")]
    await settle()
    await world.pool.unload("a", "b")
    assert [request.exception().status for request in requests] == [503, 503]
    assert not world.children


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in range(0, 500, 100)])
def test_any_order_of_events_finishes(seeds):
    for seed in seeds:
        assert asyncio.run(_random_order(random.Random(seed))) == [], f"seed {seed}"


async def _random_order(chance):
    world = World(chance.choice([1, 1, 2, 3, 0]), chance.choice([0, math.inf]), slow_exits=True)
    tasks, requests = [], []

    async def unload(name):
        if name in world.children:
            world.children[name].doomed = True
        await world.pool.unload(name)

    for _ in range(150):
        name = chance.choice("abcd")
        child = world.children.get(name, FakeChild())
        requests = [request for request in requests if not request.done()]
        events = {"ask": 6, "finish": 5, "cancel": 2, "load": 6, "exit": 6, "fail": 1, "crash": 1}
        match chance.choices([*events, "unload"], [*events.values(), 1])[0]:
            case "ask":
                requests.append(world.request(name))
                tasks.append(requests[-1])
            case "finish" if requests:
                chance.choice(requests).finish.set()
            case "cancel" if requests:
                chance.choice(requests).cancel()
            case "load":
                child.loaded.set()
            case "exit":
                child.may_exit.set()
            case "fail" if not child.loaded.is_set():
                child.fault = "It is cut short."
                child.loaded.set()
            case "crash":
                child.doomed = True
                child.died.set()
            case "unload":
                tasks.append(asyncio.create_task(unload(name)))
        for _ in range(chance.choice([0, 0, 1, 2, 5])):
            await asyncio.sleep(0)

    for request in requests:
        request.finish.set()
    for closing in (False, True):
        if closing:
            tasks.append(asyncio.create_task(world.pool.unload(*"abcd")))
        for _ in range(200):
            for child in world.children.values():
                child.loaded.set()
                child.may_exit.set()
            await asyncio.sleep(0)
        assert all(task.done() for task in tasks)
    errors = [task.exception() for task in tasks if not task.cancelled()]
    unexpected = [error for error in errors if not isinstance(error, Refusal | None)]
    return world.violations + unexpected + [*world.children]
