"""A damaged checkpoint gives a ValueError that names it, or a model that runs.

Set SPARSETILE_FUZZ_CASES for a longer search.
"""

import json
import os
import random

import pytest
import torch

from sparsetile import load_sparse, save_sparse, sparsify
from tests.pruning.models import assert_same_state, edit_tensors, language_model, save_as_bitmask, tokens

pytest.importorskip("safetensors")
CASES = int(os.environ.get("SPARSETILE_FUZZ_CASES", "80"))
ODD_VALUES = [None, True, -1, 0, 3, 2**40, 0.5, "", "..", "a\0", [], [[]], {}, {"a": 1}]


def damage_bytes(path, draw):
    data = bytearray(path.read_bytes())
    at = draw.randrange(min(len(data), draw.choice([8, 400, len(data)])))
    match draw.randrange(4):
        case 0:
            del data[at:]
        case 1:
            data[at] ^= 1 << draw.randrange(8)
        case 2:
            data[at : at + 8] = draw.randbytes(8)
        case 3:
            return path.unlink()
    path.write_bytes(data)


def damage_json(path, draw):
    root = holder = json.loads(path.read_text())
    while isinstance(holder[key := draw.choice(sorted(holder))], dict) and holder[key] and draw.random() < 0.7:
        holder = holder[key]
    if draw.random() < 0.2:
        del holder[key]
    else:
        holder[key] = draw.choice(ODD_VALUES)
    path.write_text(json.dumps(root))


def damage_tensor(path, draw):
    def change(tensors):
        name = draw.choice(sorted(tensors))
        tensor = tensors.pop(name)
        dtype = draw.choice([torch.bool, torch.uint8, torch.int8, torch.int64, torch.float64, torch.float8_e4m3fn])
        options = [
            {},
            {name: tensor[:-1]},
            {name: tensor[None]},
            {name: tensor.flatten()[0]},
            {name: tensor.to(dtype)},
            {name: torch.full_like(tensor, draw.choice([0, 1, 127]))},
            {name[: draw.randrange(len(name))]: tensor},
        ]
        tensors.update(draw.choice(options))

    edit_tensors(path, change)


@pytest.mark.parametrize("form", ["saved", "bitmask", "dense", "int8 without checksums"])
def test_damage_is_a_clear_error(tmp_path, form):
    model, folder, ids = language_model(num_hidden_layers=1, attention_bias=True), tmp_path / "model", tokens()[0]
    quantize = torch.int8 if "int8" in form else None
    sparsify(model, "magnitude", compress=form not in ("bitmask", "dense"), quantize=quantize, progress=False)
    if form == "saved":
        save_sparse(model, folder)
    elif form == "bitmask":
        save_as_bitmask(model, folder, max_shard_size="3KB")
    else:
        model.save_pretrained(folder)
    intact, refused = {path: path.read_bytes() for path in sorted(folder.iterdir())}, 0
    for seed in range(CASES):
        draw = random.Random(f"{form} {seed}")
        path = draw.choice([path for path in intact for _ in range(1 if "config" in path.name else 3)])
        draw.choice([damage_bytes, damage_json if path.suffix == ".json" else damage_tensor])(path, draw)
        try:
            loaded = load_sparse(folder)
            if "config" not in path.name:  # Another valid configuration is another model.
                assert loaded(ids).logits.shape == (2, 12, 64)
                if form == "saved":
                    assert_same_state(loaded, model)
        except Exception as error:
            error.add_note(f"seed {seed}, in {path.name}")
            if not (type(error) is ValueError and str(error).startswith(f"cannot load {folder}: ")):
                raise
            refused += 1
        path.unlink(missing_ok=True)
        path.write_bytes(intact[path])
    assert refused > CASES / 2
