"""The forward and backward passes. Tensors are handled as tables with one row for each token and head."""

import math

import torch
from torch import Tensor

from sparsetile.ops.attention.call import Call, Gradients
from sparsetile.ops.attention.torch_backend import scores
from sparsetile.ops.attention.torch_backend.arithmetic import Arithmetic, accumulate, gather
from sparsetile.ops.attention.torch_backend.schedule import Batch, Span, batches

_LOG2_E = math.log2(math.e)


def forward(call: Call) -> tuple[Tensor, Tensor]:
    with torch.autocast(call.q.device.type, enabled=False):
        state = _Forward(call)
        for batch in batches(call):
            state.run(batch)
    return state.out.view(call.out_shape), _heads_first(call, state.lse)


def backward(
    call: Call, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, bias_grad: bool
) -> Gradients:
    with torch.autocast(call.q.device.type, enabled=False):
        state = _Backward(call, out, lse, grad_out, grad_lse, bias_grad)
        for batch in batches(call):
            state.run(batch)
    return state.gradients()


def _table(x: Tensor) -> Tensor:
    return x.flatten(0, -2)


def _column(lse: Tensor) -> Tensor:
    return lse.mT.reshape(-1, 1)


def _heads_first(call: Call, column: Tensor) -> Tensor:
    return column.view(call.q.shape[:-1]).mT.clone(memory_format=torch.contiguous_format)


def _exp_(x: Tensor) -> Tensor:
    return x.mul_(_LOG2_E).exp2_()


def _store(table: Tensor, batch: Batch, values: Tensor) -> None:
    table.index_copy_(0, batch.rows[batch.real], values[batch.real].to(table.dtype))


class _Pass:
    def __init__(self, call: Call) -> None:
        self.call, self.arithmetic = call, Arithmetic(call)
        self.q, self.k, self.v = _table(call.q), _table(call.k), _table(call.v)

    def load(self, table: Tensor, rows: Tensor) -> Tensor:
        return self.arithmetic.operand(gather(table, rows))

    def zeros(self, *shape: int) -> Tensor:
        return self.q.new_zeros(shape, dtype=self.arithmetic.dtype)


class _Forward(_Pass):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.out = self.q.new_zeros(len(self.q), self.v.shape[1])
        self.lse = self.zeros(len(self.q), 1).fill_(-math.inf)

    def run(self, batch: Batch) -> None:
        """An online softmax over the batch's spans. The sink logit is its first term."""
        call, arithmetic = self.call, self.arithmetic
        q = self.load(self.q, batch.rows)
        out, total = self.zeros(*batch.rows.shape, self.v.shape[1]), self.zeros(*batch.rows.shape, 1).fill_(1)
        peak = torch.full_like(total, -math.inf)
        if call.sink_logits is not None:
            peak.copy_(call.sink_logits[batch.tiles.head][..., None])
        for span in batch.spans:
            logits = scores.scale_and_cap(call, arithmetic.product(q, self.load(self.k, span.rows).mT))
            logits = scores.bias_and_mask(call, batch, span, logits)
            previous, peak = peak, torch.maximum(peak, logits.amax(-1, keepdim=True))
            shift = peak.masked_fill(peak == -math.inf, 0)
            weights, decay = _exp_(logits.sub_(shift)), _exp_(previous - shift)
            total = total * decay + weights.sum(-1, keepdim=True)
            if (dropped := scores.dropped(call, batch, span)) is not None:
                weights.masked_fill_(dropped, 0)
            out.mul_(decay).add_(arithmetic.product(arithmetic.operand(weights), self.load(self.v, span.rows)))
        total.masked_fill_(peak == -math.inf, 1)
        _store(self.out, batch, out.div_(total * (1 - call.dropout)))
        _store(self.lse, batch, peak + total.log())


class _Backward(_Pass):
    def __init__(
        self, call: Call, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, bias_grad: bool
    ) -> None:
        super().__init__(call)
        self.out, self.lse, self.grad_out = _table(out), _column(lse), _table(grad_out)
        self.grad_lse = None if grad_lse is None else _column(grad_lse)
        self.grad_q, self.delta = self.q.new_zeros(self.q.shape), self.zeros(len(self.q), 1)
        self.grad_k, self.grad_v = self.zeros(*self.k.shape), self.zeros(*self.v.shape)
        self.grad_bias = self.zeros(*call.bias.shape) if bias_grad and call.bias is not None else None

    def run(self, batch: Batch) -> None:
        q, grad_out = self.load(self.q, batch.rows), self.load(self.grad_out, batch.rows)
        lse, delta = gather(self.lse, batch.rows), (grad_out * gather(self.out, batch.rows)).sum(-1, keepdim=True)
        if self.grad_lse is not None:
            delta -= gather(self.grad_lse, batch.rows)
        # An infinite lse gives empty rows and padding weights of exactly 0.
        unused = (lse == -math.inf) | ~batch.real[..., None]
        lse.masked_fill_(unused, math.inf)
        delta.masked_fill_(unused, 0)
        grad_q = torch.zeros_like(q)
        for span in batch.spans:
            grad_q += self._step(batch, span, q, grad_out, lse, delta)
        _store(self.grad_q, batch, grad_q.mul_(self.call.scale))
        _store(self.delta, batch, delta)

    def _step(self, batch: Batch, span: Span, q: Tensor, grad_out: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
        """Add the span's part of the keys', values' and bias's gradients, and return that of the queries'."""
        call, operand, product = self.call, self.arithmetic.operand, self.arithmetic.product
        k = self.load(self.k, span.rows)
        logits = scores.scale_and_cap(call, product(q, k.mT))
        derivative = scores.cap_derivative(call, logits) if call.softcap else None
        weights = kept = _exp_(scores.bias_and_mask(call, batch, span, logits).sub_(lse))
        grad_weights = product(grad_out, self.load(self.v, span.rows).mT)
        if (dropped := scores.dropped(call, batch, span)) is not None:
            kept = weights.masked_fill(dropped, 0)
            grad_weights.masked_fill_(dropped, 0).div_(1 - call.dropout)
        accumulate(self.grad_v, span.rows, product(operand(kept).mT, grad_out))
        grad_logits = grad_weights.sub_(delta).mul_(weights)
        if self.grad_bias is not None:
            scores.add_bias_gradient(self.grad_bias, batch, span, grad_logits)
        grad_products = operand(grad_logits if derivative is None else grad_logits.mul_(derivative))
        accumulate(self.grad_k, span.rows, product(grad_products.mT, q))
        return product(grad_products, k)

    def gradients(self) -> Gradients:
        call = self.call
        return Gradients(
            q=self.grad_q.view(call.q.shape),
            k=self.grad_k.mul_(call.scale).to(call.k.dtype).view(call.k.shape),
            v=self.grad_v.div_(1 - call.dropout).to(call.v.dtype).view(call.v.shape),
            delta=_heads_first(call, self.delta),
            bias=None if self.grad_bias is None or call.bias is None else self.grad_bias.to(call.bias.dtype),
        )
