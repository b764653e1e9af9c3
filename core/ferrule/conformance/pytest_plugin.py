"""`pytest --ferrule-backend NAME` adds the suite's cases to the tests.

Every pytest run loads this module, so it imports the rest of the suite only when asked.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ferrule.errors import FerruleError

if TYPE_CHECKING:
    from ferrule.conformance.case import Case
    from ferrule.conformance.target import Target

_DECOMPOSED = "ferrule_decomposed"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ferrule", "Ferrule's conformance suite")
    group.addoption(
        "--ferrule-backend",
        action="append",
        default=[],
        metavar="NAME",
        help="Run the suite on this backend or device id. May be given several times.",
    )
    group.addoption("--ferrule-full", action="store_true", help="Run the whole case matrix.")


def pytest_configure(config: pytest.Config) -> None:
    if backends := config.getoption("ferrule_backend"):
        config.pluginmanager.register(_Suites(config, backends))
    elif config.getoption("ferrule_full"):
        raise pytest.UsageError("--ferrule-full needs --ferrule-backend NAME.")


class _Suites:
    """The hooks that exist only when a backend is named."""

    def __init__(self, config: pytest.Config, backends: list[str]) -> None:
        from ferrule.conformance.target import Target

        self._targets = {}
        for name in dict.fromkeys(backends):
            try:
                self._targets[name] = Target(name)
            except FerruleError as error:
                raise pytest.UsageError(str(error)) from None
            config.add_cleanup(self._targets[name].close)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            for name, target in self._targets.items():
                label = f"ferrule-{name}"
                suite = Suite.from_parent(collector, name=label, nodeid=label, target=target)
                report.result.append(suite)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        if report.when == "call" and report.passed and _DECOMPOSED in dict(report.user_properties):
            return "decomposed", "d", "DECOMPOSED"
        return None


class Suite(pytest.Collector):
    def __init__(self, *, target: Target, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._target = target

    def collect(self) -> Iterator[pytest.Item]:
        from ferrule.conformance.suite import select

        for case in select(full=self.config.getoption("ferrule_full")):
            yield CaseItem.from_parent(self, name=case.name, case=case, target=self._target)


class CaseItem(pytest.Item):
    def __init__(self, *, case: Case, target: Target, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._case = case
        self._target = target

    def runtest(self) -> None:
        result = self._target.run(self._case)
        if result.outcome == "failed":
            pytest.fail(f"{result.detail}\n{result.traceback}".rstrip(), pytrace=False)
        if result.outcome == "unsupported":
            pytest.skip(f"unsupported: {result.detail}")
        if result.outcome == "decomposed":
            self.user_properties.append((_DECOMPOSED, result.detail))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath / self.nodeid.partition("::")[0], 0, self.name
