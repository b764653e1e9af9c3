import platform
import re
from pathlib import Path

import pytest

from ferrule_cpu import _native, tiers
from tests.cpu.builds import NATIVE

EVERY_FEATURE = frozenset().union(*(tier.features for tier in tiers.TIERS))


@pytest.mark.parametrize("absent", sorted(EVERY_FEATURE))
def test_a_tier_is_never_chosen_without_one_of_its_features(absent):
    names = [tier.name for tier in tiers.usable(EVERY_FEATURE - {absent})]
    assert names == (["avx2", "portable"] if absent.startswith("avx512") else ["portable"])


def test_the_fastest_tier_comes_first_and_the_baseline_needs_nothing():
    assert [tier.name for tier in tiers.usable(EVERY_FEATURE)] == ["avx512", "avx2", "portable"]
    assert [tier.name for tier in tiers.usable([])] == ["portable"]


def test_features_are_those_that_the_compiler_may_use():
    script = (NATIVE.parent / "CMakeLists.txt").read_text()
    for name, value in re.findall(r"set\((\w+) (-m.*)\)", script):
        script = script.replace(f"${{{name}}}", value)
    built = {
        name: set(re.findall(r" -m(?!no-|tune)(\S+)", flags))
        for name, flags in re.findall(r"^ *add_tier\((\w+)(.*)\)", script, re.MULTILINE)
    }
    assert built == {tier.name: tier.features for tier in tiers.TIERS}


def test_every_feature_is_probed_and_the_system_agrees():
    probed = re.findall(r'PROBE\("(\w+)"\)', (NATIVE / "module.cpp").read_text())
    assert set(probed) == EVERY_FEATURE
    flags = Path("/proc/cpuinfo").read_text().replace("_", "").split()
    expected = EVERY_FEATURE.intersection(flags) if platform.machine() == "x86_64" else set()
    assert set(_native.features()) == expected
