"""What Linux says of the machine's GPUs."""

from pathlib import Path

_INTEL = "0x8086"
_DRM, _WSL = Path("/sys/class/drm"), Path("/dev/dxg")


def may_have_intel_gpu() -> bool:
    try:
        vendors = _DRM.glob("renderD*/device/vendor")
        return _WSL.exists() or any(_INTEL in x.read_text(encoding="ascii") for x in vendors)
    except OSError:
        return True
