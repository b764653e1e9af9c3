"""Places graphs on devices, keeps their plans, and replays them."""

from ferrule.scheduler.compiled import CompiledGraph
from ferrule.scheduler.guard import Guard
from ferrule.scheduler.placement import Placement, Remark
from ferrule.scheduler.plan import Plan
from ferrule.scheduler.scheduler import Scheduler

__all__ = ["CompiledGraph", "Guard", "Placement", "Plan", "Remark", "Scheduler"]
