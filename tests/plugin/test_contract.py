import inspect

from ferrule import plugin
from ferrule.plugin.loading import required_methods

PROTOCOLS = (plugin.Backend, plugin.Device, plugin.Buffer, plugin.Executable)


def test_a_backend_needs_at_most_ten_methods():
    methods = [name for protocol in PROTOCOLS for name in required_methods(protocol)]
    assert len(methods) <= 10
    # Asking for another would break every backend, so it takes a new version.
    assert (plugin.API_VERSION, " ".join(methods)) == (
        1,
        "devices open declines allocate upload compile close write read run",
    )


def test_every_method_is_typed_and_documented():
    for protocol in PROTOCOLS:
        for name in required_methods(protocol):
            method = getattr(protocol, name)
            _, *parameters = inspect.signature(method).parameters
            assert method.__doc__, name
            assert list(method.__annotations__) == [*parameters, "return"]
