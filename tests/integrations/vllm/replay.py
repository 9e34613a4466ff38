"""Steps that a real engine made for a full and a windowed layer, and a runner that feeds them as vLLM's does.

engine/checks.py records them. Four requests run in chunks and then decode, and the last shares the third's pages.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import torch

from sparsetile.integrations.vllm.batch import plan_batch
from sparsetile.integrations.vllm.layer import LayerAttention
from sparsetile.integrations.vllm.pages import summarized_row

FILE = Path(__file__).with_name("batches.json")
PAGE, WINDOW = 16, 24
HEADS, KV_HEADS, DIM = 8, 2, 64
_PAGES, _TABLE_WIDTH, _MOST_TOKENS, _MOST_REQUESTS = 160, 64, 256, 8


def record(common):
    lengths = common.seq_lens.tolist()
    table = [row[: -(-length // PAGE)] for row, length in zip(common.block_table_tensor.tolist(), lengths, strict=True)]
    slots = common.slot_mapping[: common.num_actual_tokens].tolist()
    return {"starts": common.query_start_loc.tolist(), "lengths": lengths, "table": table, "slots": slots}


def recorded():
    return json.loads(FILE.read_text())


class Runner:
    """Keeps a cache that starts as NaN, and buffers that each step overwrites.

    A batch that vLLM would replay from a graph is padded as it would be. On a GPU its graph is captured on first use.
    """

    def __init__(self, settings, device, dtype, fp8=False, heads_first=True, **options):
        self.settings, self.graphs = settings, {}
        self.attention = LayerAttention(settings, DIM**-0.5, **options)
        scales = {"_k_scale": torch.tensor(0.5, device=device), "_v_scale": torch.tensor([0.25, 2.0], device=device)}
        self.layer = SimpleNamespace(head_size=DIM, head_size_v=DIM, **scales)
        row = 2 * DIM if settings.sparse_decoding is None else summarized_row(DIM, DIM)
        shape = (_PAGES, KV_HEADS, PAGE, row) if heads_first else (_PAGES, PAGE, KV_HEADS, row)
        cache = torch.full(shape, 255 if fp8 else torch.nan, dtype=torch.uint8 if fp8 else dtype, device=device)
        self.cache = cache if heads_first else cache.transpose(1, 2)
        self._qkv = torch.zeros(_MOST_TOKENS, HEADS + 2 * KV_HEADS, DIM, dtype=dtype, device=device)
        self._out = torch.zeros(_MOST_TOKENS, HEADS, DIM, dtype=dtype, device=device)
        self._slots = torch.zeros(_MOST_TOKENS, dtype=torch.int64, device=device)
        sizes = {"starts": (_MOST_REQUESTS + 1,), "lengths": (_MOST_REQUESTS,), "table": (_MOST_REQUESTS, _TABLE_WIDTH)}
        self._ints = {name: torch.zeros(size, dtype=torch.int32, device=device) for name, size in sizes.items()}

    def run(self, step, q, k, v):
        tokens, requests = len(q), len(step["lengths"])
        self._load(step, torch.cat((q, k, v), 1))
        if tokens == requests:
            shape = (_MOST_REQUESTS, _MOST_REQUESTS, 1)
        elif self.settings.exact:
            shape = (_MOST_TOKENS, _MOST_REQUESTS, _MOST_TOKENS)
        else:
            self._forward(step, tokens, requests, int(torch.tensor(step["starts"]).diff().max()))
            return self._out[:tokens].clone()
        if not self.cache.is_cuda:
            self._forward(step, *shape)
            return self._out[:tokens].clone()
        if shape not in self.graphs:
            self._forward(step, *shape)  # Compiles the kernels, as vLLM's warm-up does.
            self.graphs[shape] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graphs[shape]):
                self._forward(step, *shape)
        self._out.fill_(torch.nan)
        self.graphs[shape].replay()
        return self._out[:tokens].clone()

    def _load(self, step, qkv):
        """Rows of the table keep their stale entries."""
        paddings = (
            (self._qkv, torch.nan),
            (self._slots, -1),
            (self._ints["starts"], len(qkv)),
            (self._ints["lengths"], 0),
        )
        for (buffer, padding), values in zip(
            paddings, (qkv, step["slots"], step["starts"], step["lengths"]), strict=True
        ):
            buffer.fill_(padding)[: len(values)] = torch.as_tensor(values)
        for row, pages in zip(self._ints["table"], step["table"], strict=False):
            row[: len(pages)] = torch.tensor(pages)

    def _forward(self, step, tokens, requests, longest):
        common = SimpleNamespace(
            causal=True,
            query_start_loc=self._ints["starts"][: requests + 1],
            query_start_loc_cpu=torch.tensor(step["starts"]),
            seq_lens=self._ints["lengths"][:requests],
            seq_lens_cpu_upper_bound=torch.tensor(step["lengths"]),
            block_table_tensor=self._ints["table"][:requests],
            num_actual_tokens=tokens,
            max_query_len=longest,
        )
        q, k, v = self._qkv.split((HEADS, KV_HEADS, KV_HEADS), 1)
        self.attention.do_kv_cache_update(self.layer, k, v, self.cache, self._slots[:tokens])
        self.attention.forward(self.layer, q, k, v, self.cache, plan_batch(common, self.settings, PAGE), self._out)
