"""The q, k and v that a trained language model gives its attention while it reads real text.

To run test_real_model.py on a machine without a network, write them on one that has it:

    python tests/ops/attention/activations.py activations.safetensors
    SPARSETILE_TEST_ACTIVATIONS=activations.safetensors pytest tests/ops/attention/test_real_model.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (0, 15, 29)
TOKENS = 3000


def _text():
    licence = (Path(__file__).parents[3] / "LICENSE").read_text()
    return licence[:6000] + "\n\n".join(topics[name] for name in ("execmodel", "naming", "specialnames"))


def capture(tokens=TOKENS):
    """fp16 `(1, tokens, heads, 64)` after the rotary embedding, named as "15.q". OSError if the model cannot be had."""
    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    captured = {}

    def record(module, q, k, v, mask, *, scaling, **_):
        if module.layer_idx in LAYERS:
            for name, x in zip("qkv", (q, k, v), strict=True):
                captured[f"{module.layer_idx}.{name}"] = x.transpose(1, 2).half().contiguous()
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
        return out.transpose(1, 2), None

    AttentionInterface.register("recording", record)
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="recording")
    ids = AutoTokenizer.from_pretrained(MODEL)(_text(), truncation=True, max_length=tokens, return_tensors="pt")
    with torch.no_grad():
        model(ids.input_ids, use_cache=False)
    return captured


if __name__ == "__main__":
    from safetensors.torch import save_file

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="the safetensors file to write")
    file = parser.parse_args().file
    if file.exists():
        parser.error(f"{file} already exists")
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file(capture(), file, metadata={"model": MODEL})
