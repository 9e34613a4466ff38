"""Two things that `torch.compile` needs help with before PyTorch 2.14: reading a closure's cell, and `~`.

Only the releases before that one run this code, so a new release cannot break the private names in it.
"""

from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.variables import BuiltinVariable, UserDefinedObjectVariable

IS_OLD = torch.__version__ < "2.14"


def traced_cell(function: Any, name: str) -> Any:
    """What a mask function's cell holds, if Dynamo is tracing this call, and otherwise None."""
    found = None
    comptime(_load_cell)
    return found


def _load_cell(context: Any) -> None:
    """Sets `found` in `traced_cell`. It gets the cell as a call of the function would, and so with the same guards."""
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    names = tracer.symbolic_locals
    cells = names["function"].realize().bind_args(tracer, [names["found"]] * 4, {})
    names["found"] = tracer.output.side_effects.load_cell(cells[names["name"].as_python_constant()])


def trace_inversion(kind: type) -> None:
    """Lets compiled code apply `~` to instances of this class. Dynamo treats all other operands as before."""

    def call_invert(_: Any, tracer: Any, operand: Any) -> Any:
        is_ours = isinstance(operand, UserDefinedObjectVariable) and operand.python_type() is kind
        return operand.call_method(tracer, "__invert__", [], {}) if is_ours else None

    if IS_OLD and not hasattr(BuiltinVariable, "call_invert"):
        BuiltinVariable.call_invert = call_invert  # type: ignore[method-assign, assignment]
