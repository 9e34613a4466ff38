"""Attention across the processes of `torch.distributed`. docs/guides/distributed.md is the manual."""

from sparsetile.integrations.distributed.context import context_parallel_attention, plan_context
from sparsetile.integrations.distributed.dtensor import register
from sparsetile.integrations.distributed.plan import ContextPlan

__all__ = ["ContextPlan", "context_parallel_attention", "plan_context", "register"]
