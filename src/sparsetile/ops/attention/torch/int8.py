"""8-bit attention, simulated: q, k, v and the weights are rounded as `attention.int8` says, and multiplied in fp32."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparsetile.ops.attention import int8
from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.torch import passes, scores
from sparsetile.ops.attention.torch.passes import LOG2_E, exp_, store
from sparsetile.ops.attention.torch.schedule import Batch, sequences
from sparsetile.ops.attention.torch.scores import gather

_STEP_ELEMENTS = 2**22  # of k, quantised at once
_LARGEST_E4M3, _ITS_BYTE = 448, 126


def _scale(x: Tensor, dims: tuple[int, ...], largest: int) -> Tensor:
    return x.abs().amax(dims, keepdim=True).clamp_min(int8.SMALLEST_MAXIMUM) / largest


def _to_int8(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The integers, still in fp32, and their scale."""
    scale = _scale(x, dims, 127)
    return (x / scale).round_(), scale


def _as_e4m3(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    scale = _scale(x, dims, _LARGEST_E4M3)
    return (x / scale).to(torch.float8_e4m3fn).float().mul_(scale)


def _weights(below_top: Tensor) -> Tensor:
    """Works in place. An e4m3 byte, shifted, is the fp16 number that is 256 times smaller, which converts faster."""
    byte = below_top.mul_(8 * LOG2_E).add_(_ITS_BYTE).clamp_(0, _ITS_BYTE).round_()
    return below_top.copy_(byte.to(torch.int16).bitwise_left_shift_(7).view(torch.float16))


class Forward(passes.Forward):
    def __init__(self, call: Call, sound: Tensor | None) -> None:
        if (rule := int8.padding_rule(call)) and call.bias is not None:
            call = call._replace(bias=rule(call.bias))
        super().__init__(call._replace(precision="ieee"), sound)
        self.size, self.width = int8.group_size(call), int8.rotated_width(call)
        self.rotation = int8.rotation(self.width, call.q.device)[: call.q.shape[-1]]
        self._quantize_keys(*self._groups(sound))

    def _rotate(self, x: Tensor) -> Tensor:
        return self.arithmetic.product(x.flatten(0, -2)[None], self.rotation[None]).view(*x.shape[:-1], self.width)

    def _groups(self, sound: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each group's rows in k and v, and which of them are valid. Both are `(groups * heads, size)`."""
        call, heads, device = self.call, self.call.k.shape[-2], self.k.device
        starts, lengths = sequences(call.k, call.cu_seqlens_k, sound)
        counts = (lengths + self.size - 1) // self.size
        b = torch.repeat_interleave(counts)[:, None]
        rank = torch.arange(len(b), device=device)[:, None] - (counts.cumsum(0) - counts)[b]
        positions = rank * self.size + torch.arange(self.size, device=device)
        valid = positions < lengths[b]
        positions = positions * valid
        if call.bias is not None:
            bias = call.bias[:, 0, 0].expand(call.batch, call.max_seqlen_k)[b, positions]
            valid &= bias if bias.dtype == torch.bool else bias != -math.inf
        rows = (starts[b] + positions)[:, None] * heads + torch.arange(heads, device=device)[:, None]
        return rows.flatten(0, 1), valid.repeat_interleave(heads, 0)

    def _quantize_keys(self, rows: Tensor, valid: Tensor) -> None:
        """Replaces the tables of k and v. Keys that are not valid become zeros, in a last group with a mean of 0."""
        keys, values = self.zeros(len(self.k), self.width), self.zeros(*self.v.shape)
        self.means, self.key_scales = self.zeros(len(rows) + 1, self.width), self.zeros(len(rows) + 1)
        self.group_of = rows.new_full((len(keys),), -1)
        step = max(_STEP_ELEMENTS // (self.size * self.width), 1)
        for groups in torch.arange(len(rows), device=rows.device).split(step):
            own, used = rows[groups], valid[groups]
            k, v = (self.load(table, own).where(used[..., None], 0) for table in (self.k, self.v))
            k = self._rotate(k)
            mean = torch.mul(*_to_int8(k.sum(1, keepdim=True) / used.sum(1).clamp_min(1)[:, None, None], (2,)))
            k, scales = _to_int8((k - mean).where(used[..., None], 0), (1, 2))
            self.key_scales[groups] = scales.flatten()
            written = own[used]
            keys[written], values[written] = k[used], _as_e4m3(v, (1, 2))[used]
            self.means[groups], self.group_of[written] = mean[:, 0], groups[:, None].expand_as(own)[used]
        self.k, self.v = keys, values

    def _last_means(self, batch: Batch) -> Tensor:
        """Of the last group with a valid key that each tile visits, `(tiles, width, 1)`."""
        last = torch.full_like(batch.rows[:, 0], -1)
        for span in batch.spans:
            last = torch.maximum(last, self.group_of[span.rows].amax(1))
        return self.means[last, :, None]

    def _products(self, q: Tensor, q_scales: Tensor, rows: Tensor) -> Tensor:
        """q . k for the keys in these rows. Sums of integers are exact in fp32."""
        product, keys = self.arithmetic.product, rows.shape[1]
        rows = pad(rows, (0, -keys % self.size), value=-1)
        groups = self.group_of[rows].masked_fill_(rows < 0, -1).unflatten(1, (-1, self.size)).amax(2)
        sums = product(q, gather(self.k, rows.clamp_min(0)).mT).unflatten(2, (-1, self.size))
        if int8.drops_low_byte(self.call):
            sums.div_(256).ceil_().sub_(0.5).mul_(256)
        offsets = product(q, self.means[groups].mT).mul_(q_scales)
        sums.mul_((q_scales * self.key_scales[groups][:, None])[..., None]).add_(offsets[..., None])
        return sums.flatten(2)[..., :keys]

    def run(self, batch: Batch) -> None:
        """An online softmax over the batch's spans. The sink logit joins at the end, once the row's offset is known."""
        call, product = self.call, self.arithmetic.product
        exact = self._rotate(self.load(self.q, batch.rows))
        q, q_scales = _to_int8(exact, (2,))
        lost = product(exact - q * q_scales, self._last_means(batch)).div_(self.width)
        out, total = self.zeros(*batch.rows.shape, self.v.shape[1]), self.zeros(*batch.rows.shape, 1)
        peak = torch.full_like(total, -math.inf)
        for span in batch.spans:
            logits = self._products(q, q_scales / self.width, span.rows)
            logits = scores.scale_and_cap(call, logits.add_(lost) if call.softcap else logits)
            logits, keys = scores.bias_and_mask(call, batch, span, logits), logits.shape[2]
            if keys % self.size:
                logits = pad(logits, (0, -keys % self.size), value=-math.inf)
            logits = logits.unflatten(2, (-1, self.size))
            tops = logits.amax(3, keepdim=True)
            weights = _weights(logits.sub_(tops.masked_fill(tops == -math.inf, 0)))
            previous, peak = peak, torch.maximum(peak, tops.amax(2))
            shift = peak.masked_fill(peak == -math.inf, 0)
            factors, decay = exp_(tops - shift[..., None]).mul_(256 / _LARGEST_E4M3), exp_(previous - shift)
            weights = weights.mul_(factors).flatten(2)[..., :keys]
            total = total * decay + weights.sum(2, keepdim=True)
            out.mul_(decay).add_(product(weights, gather(self.v, span.rows)))
        empty = peak == -math.inf
        lse = (peak + total.log() + (0 if call.softcap else lost * call.scale)).masked_fill_(empty, -math.inf)
        out.div_(total)
        if call.sink_logits is not None:
            sinks = call.sink_logits[batch.tiles.head][..., None]
            out.mul_((lse - sinks).sigmoid_())
            lse = torch.logaddexp(lse, sinks)
        spoiled = batch.tiles.spoiled[..., None]
        store(self.out, batch, out.masked_fill_(empty, 0).masked_fill_(spoiled, math.nan))
        store(self.lse, batch, lse.masked_fill_(spoiled, math.nan))
