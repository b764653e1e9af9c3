"""`ferrule devices`: what can compute here, and why other backends cannot."""

import contextlib
import sys
from dataclasses import fields

from ferrule.cli import flags
from ferrule.cli.terminal import show, show_json, show_table, size
from ferrule.plugin import BackendError, DeviceInfo, DeviceOptions, loading
from ferrule.scheduler import registry


def devices(as_json: flags.Json = False) -> None:
    """List the devices, and why any backend is unusable."""
    with contextlib.redirect_stdout(sys.stderr):  # What a plugin prints is not the result.
        found, problems = survey(registry.installed())
    if as_json:
        names = ["id", *(field.name for field in fields(DeviceInfo))]
        listed = [{name: getattr(info, name) for name in names} for info in found]
        show_json({"devices": listed, "unavailable": problems})
        return
    rows = [(info.id, _kind(info), size(info.memory), info.name) for info in found]
    show_table(rows, header=("device", "kind", "memory", "name"))
    for subject, cause in problems.items():
        show(_without_control_codes(f"\n{subject} is unavailable. {cause}"))


def survey(installed: registry.Registry) -> tuple[list[DeviceInfo], dict[str, str]]:
    """Opens each device, since some faults of a driver or a plugin show only then."""
    found, problems = [], installed.problems()
    for info in installed.devices():
        try:
            with loading.contained(f"Closing {info.id} failed"):
                installed.open(info, DeviceOptions(threads=1)).close()
        except BackendError as error:
            problems[info.id] = str(error)
        else:
            found.append(info)
    return found, problems


def _kind(info: DeviceInfo) -> str:
    return "software" if info.software else "host" if info.host else "accelerator"


def _without_control_codes(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
