"""The forward and backward passes. Tensors are handled as tables with one row for each token and head."""

import math

import torch
from torch import Tensor

from sparsetile.ops.attention import values
from sparsetile.ops.attention.arguments import LARGEST_EXACT_LSE, sum_dtype
from sparsetile.ops.attention.call import Call, Gradients
from sparsetile.ops.attention.torch import scores
from sparsetile.ops.attention.torch.schedule import Batch, Span, batches
from sparsetile.ops.attention.torch.scores import Arithmetic, accumulate, gather

LOG2_E = math.log2(math.e)


def forward(call: Call, kind: "type[Forward] | None" = None) -> tuple[Tensor, Tensor]:
    if call.packed and call.batch:
        sound, (spoiled, _), faults = values.survey_packing(call)
    else:
        sound, spoiled, faults = None, None, []
    if call.has_pairs:
        with torch.autocast(call.q.device.type, enabled=False):
            state = (kind or Forward)(call, sound)
            for batch in batches(call, sound):
                state.run(batch)
        out, lse = state.out.view(call.out_shape), _heads_first(call, state.lse)
    else:
        out, lse = _without_keys(call)
    if faults and spoiled is not None:
        spoiled = spoiled.to(out.device)
        out[spoiled], lse[:, spoiled] = math.nan, math.nan
    if call.sinks is not None and call.has_pairs and (call.sinks < 0).any():
        faults.append(values.SINK_TOKENS)
    for fault in faults:
        fault.note()
    return out, lse


def _without_keys(call: Call) -> tuple[Tensor, Tensor]:
    q = call.q
    lse = q.new_full(call.lse_shape, -torch.inf, dtype=sum_dtype(q))
    if call.sink_logits is not None:
        sinks = call.sink_logits[:, None]
        if call.cu_seqlens_q is not None:
            tokens = torch.arange(q.shape[0], device=q.device)
            sinks = torch.where((tokens >= call.cu_seqlens_q[0]) & (tokens < call.cu_seqlens_q[-1]), sinks, -torch.inf)
        lse.copy_(sinks)
    return q.new_zeros(call.out_shape), lse


def backward(call: Call) -> Gradients:
    soundness = values.survey_packing(call) if call.packed and call.has_pairs else None
    with torch.autocast(call.q.device.type, enabled=False):
        state = _Backward(call)
        for batch in batches(call, soundness and soundness.sequences) if call.has_pairs else ():
            state.run(batch)
    grads = state.gradients()
    if soundness and soundness.faults:
        queries, keys = (spoiled.to(call.q.device) for spoiled in soundness.spoiled)
        grads.q[queries], grads.delta[:, queries], grads.k[keys], grads.v[keys] = (math.nan,) * 4
    return grads


def _table(x: Tensor) -> Tensor:
    return x.flatten(0, -2)


def _column(lse: Tensor) -> Tensor:
    return lse.mT.reshape(-1, 1)


def _heads_first(call: Call, column: Tensor) -> Tensor:
    return column.view(call.q.shape[:-1]).mT.clone(memory_format=torch.contiguous_format)


def exp_(x: Tensor) -> Tensor:
    return x.mul_(LOG2_E).exp2_()


def store(table: Tensor, batch: Batch, values: Tensor) -> None:
    table.index_copy_(0, batch.rows[batch.real], values[batch.real].to(table.dtype))


class _Pass:
    def __init__(self, call: Call) -> None:
        self.call, self.arithmetic = call, Arithmetic(call)
        self.q, self.k, self.v = _table(call.q), _table(call.k), _table(call.v)

    def load(self, table: Tensor, rows: Tensor) -> Tensor:
        return self.arithmetic.operand(gather(table, rows))

    def zeros(self, *shape: int) -> Tensor:
        return self.q.new_zeros(shape, dtype=self.arithmetic.dtype)


class Forward(_Pass):
    def __init__(self, call: Call, sound: Tensor | None) -> None:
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
            weights, decay = exp_(logits.sub_(shift)), exp_(previous - shift)
            total = total * decay + weights.sum(-1, keepdim=True)
            if (dropped := scores.dropped(call, batch, span)) is not None:
                weights.masked_fill_(dropped, 0)
            out.mul_(decay).add_(arithmetic.product(arithmetic.operand(weights), self.load(self.v, span.rows)))
        total.masked_fill_(peak == -math.inf, 1).masked_fill_(batch.tiles.spoiled[..., None], math.nan)
        store(self.out, batch, out.div_(total * (1 - call.dropout)))
        store(self.lse, batch, peak + total.log())


class _Backward(_Pass):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        assert call.out is not None and call.lse is not None and call.grad_out is not None
        self.out, self.lse, self.grad_out = _table(call.out), _column(call.lse), _table(call.grad_out)
        self.grad_lse = None if call.grad_lse is None else _column(call.grad_lse)
        self.grad_q, self.delta = self.q.new_zeros(self.q.shape), self.zeros(len(self.q), 1)
        self.grad_k, self.grad_v = self.zeros(*self.k.shape), self.zeros(*self.v.shape)
        self.grad_bias = self.zeros(*call.bias.shape) if call.bias_grad and call.bias is not None else None
        if self.grad_lse is not None and not call.has_pairs:
            self.delta -= self.grad_lse

    def run(self, batch: Batch) -> None:
        q, grad_out = self.load(self.q, batch.rows), self.load(self.grad_out, batch.rows)
        lse, delta = gather(self.lse, batch.rows), (grad_out * gather(self.out, batch.rows)).sum(-1, keepdim=True)
        if self.grad_lse is not None:
            delta -= gather(self.grad_lse, batch.rows)
        # An infinite lse gives empty rows and padding weights of exactly 0.
        unused = (lse == -math.inf) | ~batch.real[..., None]
        lse.masked_fill_(unused, math.inf)
        delta.masked_fill_(unused, 0)
        grad_q, totals = torch.zeros_like(q), self._totals(batch, q, lse)
        for span in batch.spans:
            grad_q += self._step(batch, span, q, grad_out, (lse, totals), delta)
        store(self.grad_q, batch, grad_q.mul_(self.call.scale))
        store(self.delta, batch, delta)

    def _probabilities(self, batch: Batch, span: Span, logits: Tensor, lse: Tensor) -> Tensor:
        """Rounding may leave a huge score above its row's log-sum-exp, but no probability is above 1."""
        return exp_(scores.bias_and_mask(self.call, batch, span, logits).sub_(lse).clamp_max_(0))

    def _totals(self, batch: Batch, q: Tensor, lse: Tensor) -> Tensor | None:
        """What the probabilities add up to in rows whose log-sum-exp a huge bias has rounded. None without any."""
        call = self.call
        if call.bias is None or call.bias.dtype == torch.bool:
            return None
        rounded = lse.isfinite() & (lse.abs() > LARGEST_EXACT_LSE)
        if not rounded.any():
            return None
        totals = torch.zeros_like(lse)
        if call.sink_logits is not None:
            totals += (call.sink_logits[batch.tiles.head][..., None] - lse).exp()
        for span in batch.spans:
            logits = scores.scale_and_cap(call, self.arithmetic.product(q, self.load(self.k, span.rows).mT))
            totals += self._probabilities(batch, span, logits, lse).sum(-1, keepdim=True)
        return totals.where(rounded & (totals > 0), 1)

    def _step(
        self, batch: Batch, span: Span, q: Tensor, grad_out: Tensor, norm: tuple[Tensor, Tensor | None], delta: Tensor
    ) -> Tensor:
        """Add the span's part of the keys', values' and bias's gradients, and return that of the queries'."""
        call, operand, product = self.call, self.arithmetic.operand, self.arithmetic.product
        k = self.load(self.k, span.rows)
        logits = scores.scale_and_cap(call, product(q, k.mT))
        derivative = scores.cap_derivative(call, logits) if call.softcap else None
        weights = kept = self._probabilities(batch, span, logits, norm[0])
        if norm[1] is not None:
            weights.div_(norm[1])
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
            bias=call.q.new_empty(0)
            if self.grad_bias is None or call.bias is None
            else self.grad_bias.to(call.bias.dtype),
        )
