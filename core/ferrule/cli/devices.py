"""`ferrule devices`: what can compute here, and why other backends cannot."""

from dataclasses import asdict

from ferrule.cli import flags
from ferrule.cli.terminal import show, show_json, show_table, size
from ferrule.plugin import DeviceInfo, registry


def devices(as_json: flags.Json = False) -> None:
    """List the devices, and why any backend is unusable."""
    found, problems = registry.installed().devices(), registry.installed().problems()
    if as_json:
        listed = [{"id": info.id, **asdict(info)} for info in found]
        show_json({"devices": listed, "unavailable": problems})
        return
    rows = [(info.id, _kind(info), size(info.memory), info.name) for info in found]
    show_table(rows, header=("device", "kind", "memory", "name"))
    for backend, cause in problems.items():
        show(f"\n{backend} is unavailable. {cause}")


def _kind(info: DeviceInfo) -> str:
    return "software" if info.software else "host" if info.host else "accelerator"
