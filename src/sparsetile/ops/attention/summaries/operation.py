"""Writing summaries and choosing from them, as operations."""

import torch

from sparsetile.ops.attention.summaries import portable
from sparsetile.ops.attention.summaries import torch as in_torch
from sparsetile.ops.attention.summaries.call import Choice, Update
from sparsetile.runtime.operation import Operation
from sparsetile.runtime.plan import eagerly

UPDATE = Operation(
    "update_summaries_",
    Update,
    check=Update.check,
    backends={"portable": portable.update, "torch": lambda spec: eagerly(in_torch.update, spec)},
    results=0,
    writes=("summaries",),
    check_values=Update.check_values,
)

CHOOSE = Operation(
    "select_decoding_blocks",
    Choice,
    check=Choice.check,
    backends={"portable": portable.choose, "torch": lambda spec: eagerly(in_torch.choose, spec)},
    results=1,
    shapes=lambda call: [call.q.new_empty(call.lists_shape, dtype=torch.int32)],
    check_values=Choice.check_values,
)
