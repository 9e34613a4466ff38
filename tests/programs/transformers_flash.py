"""transformers' `flash_attention_2` matches its eager attention, and `"sparsetile"` needs no `register()`."""

import torch
import transformers
from shared import assert_near, on_sparsetile
from transformers.utils import import_utils

# transformers offers FlashAttention only beside an accelerator. Pretending to this one changes nothing else.
import_utils.is_torch_mlu_available = lambda: True

NEW = not transformers.__version__.startswith("4.")
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
IDS = torch.randint(3, 64, (2, 20), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(20) >= torch.tensor([[0], [7]])).long()


def build(kind, config, attention, **settings):
    torch.manual_seed(0)
    config = config(**SIZES, num_attention_heads=2, initializer_range=0.1, **settings)
    return kind.from_config(config, attn_implementation=attention, dtype=torch.float16).eval()


def decoder(attention):
    settings = {"num_key_value_heads": 1, "sliding_window": 9}
    return build(transformers.AutoModelForCausalLM, transformers.MistralConfig, attention, **settings)


def both_passes(model, ids, mask=None, **inputs):
    logits = model(ids, attention_mask=mask, **inputs).logits
    logits = logits if mask is None else logits[mask.bool()]
    (weight, *_) = (p for name, p in model.named_parameters() if "q_proj" in name or "Wqkv" in name)
    return logits, *torch.autograd.grad(logits.float().square().mean(), weight)


def check_decoder(attention="flash_attention_2"):
    eager, flash = decoder("eager"), decoder(attention)
    for mask in (None, MASK):
        with on_sparsetile():
            assert_near(both_passes(flash, IDS, mask), both_passes(eager, IDS, mask))
    with on_sparsetile():
        packed = flash(IDS.view(1, -1), position_ids=torch.arange(20).repeat(1, 2), use_cache=False).logits
    assert_near(packed.view(2, 20, -1), eager(IDS).logits)
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with on_sparsetile():
        assert_near(*(model.generate(IDS, attention_mask=MASK, **options).logits for model in (flash, eager)))


def check_modernbert():
    """Release 4.57 builds on the drop-in's rotary module and kernel."""
    settings = {"local_attention": 8, "global_attn_every_n_layers": 2, "reference_compile": False}
    settings |= dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 1)
    settings |= {"repad_logits_with_grad": True}
    flash, eager = (
        build(transformers.AutoModelForMaskedLM, transformers.ModernBertConfig, attention, **settings)
        for attention in ("flash_attention_2", "eager")
    )
    with on_sparsetile("attention", *([] if NEW else ["rotary"])):
        assert_near(both_passes(flash, IDS, MASK.flip(1)), both_passes(eager, IDS, MASK.flip(1)))


def check_continuous_batching(attention="flash_attention_2"):
    """On a GPU it switches a 16-bit model to `flash_attention_2` by itself, once that seems installed."""
    eager, flash, prompts = decoder("eager"), decoder(attention), [IDS[0].tolist(), IDS[1, :6].tolist()]
    generation = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=2)
    expected = [eager.generate(torch.tensor([ids]), generation)[0, len(ids) :].tolist() for ids in prompts]
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)
    results = flash.generate_batch(prompts, generation, continuous_batching_config=batching, progress_bar=False)
    assert [result.generated_tokens for result in results.values()] == expected, (results, expected)


def check_registration():
    if NEW:
        with on_sparsetile():
            assert_near(both_passes(decoder("sparsetile"), IDS, MASK), both_passes(decoder("eager"), IDS, MASK))
        return
    try:
        decoder("sparsetile")(IDS)
    except ImportError as error:
        assert "needs transformers 5.17" in str(error)
    else:
        raise AssertionError("an unsupported release ran")


def check_server():
    """`transformers serve` has a list of the names that it accepts."""
    from transformers.cli.serving import model_manager

    loader = getattr(model_manager, "ModelLoader", None) or model_manager.ModelManager
    assert loader(device="cpu", attn_implementation="sparsetile").attn_implementation == "sparsetile"


if __name__ == "__main__":
    check_decoder()
    check_modernbert()
    check_registration()
    if NEW:
        check_continuous_batching()
        check_continuous_batching("sparsetile")
        check_server()
