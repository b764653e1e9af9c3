"""A fit counts a head, through every plan that it can make."""

import pytest

from ferrule.engine.devices import choose_devices
from ferrule.engine.drafting.tapped import Tapped
from ferrule.engine.fit import fit
from ferrule.engine.options import LoadOptions
from ferrule.scheduler import registry
from ferrule.weights import open_checkpoint
from tests.drafters.files import HEADS
from tests.drafters.recording import SEEDED, load, prompt
from tests.drafters.targets import speculation, target


def need(**options):
    parsed = LoadOptions(context=256, kv_type="f32", **options)
    devices = choose_devices(registry.installed(), "cpu", parsed)
    fitted = fit(devices, open_checkpoint(target("hy_v3").path), parsed)
    try:
        return fitted.needs()[0]
    finally:
        fitted.scheduler.close()


@pytest.mark.parametrize(("head", "layers"), [("mtp", 1), ("eagle3", 1), ("dflash", 4)])
def test_its_weights_and_its_cache_are_counted(head, layers):
    """What it borrows of the target is not counted twice."""
    alone, both = need(), need(**speculation(head))
    tensors = HEADS[head].tensors if head in HEADS else target("hy_v3").contents.tensors
    own = sum(x.nbytes for name, x in tensors.items() if head in HEADS or "blk.3." in name)
    borrowed = target("hy_v3").contents.tensors["output.weight"].nbytes
    assert abs(both.weights - alone.weights - own) < borrowed / 2
    assert both.states - alone.states == layers * 256 * 2 * (2 * 16) * 4


@pytest.mark.parametrize("head", ["eagle3", "dflash"])
def test_it_makes_no_plan_that_it_did_not_list(head, monkeypatch):
    built, graph = set(), Tapped._graph

    def noting(drafter, key, layout):
        built.add(key)
        return graph(drafter, key, layout)

    monkeypatch.setattr(Tapped, "_graph", noting)
    with load("llama", head, fit=False) as model:
        drafter, at_load = model._engine.drafter, built.copy()
        built.clear()
        drafter.graphs(drafter.cache.layout, drafter.cache.scheduler)
        listed = built.copy()
        built.clear()
        built |= at_load
        for count in 1, 3, 32:
            model.generate_batch([prompt(1 + n, n) for n in range(count)], max_tokens=6, **SEEDED)
    assert len(built) > 3
    assert built <= listed
