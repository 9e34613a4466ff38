"""Runs one architecture on eager attention and on ours, in every way that eager attention can run it."""

import contextlib
import copy
import inspect
from unittest import mock

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, DataCollatorWithFlattening

from sparsetile.integrations.transformers.attention import attention_forward
from tests.integrations.transformers import shrinking
from tests.integrations.transformers.inputs import candidate_inputs, pictures
from tests.integrations.transformers.shrinking import TOKENS

MATCHES, MATCHES_SDPA, REFUSED = "matches", "matches SDPA, where eager attention does not", "refused"
TOLERANCE = 2e-3  # of each result's norm. A key too many or too few moves it by a tenth.
WITHOUT_EAGER = {"qwen2_5_omni_dit"}  # SDPA stands in for it.


class Untestable(Exception):
    """No tiny model or no input could be made, whatever its attention."""


def _results(output, real=None):
    """The float tensors of a model's output, without the rows of padding."""
    if isinstance(output, dict):  # Kosmos-2 returns some attention weights unasked.
        output = [value for name, value in output.items() if not name.endswith("attentions")]
    values = [output] if torch.is_tensor(output) else output
    values = [x for value in values for x in (value if isinstance(value, (list, tuple)) else [value])]
    tensors = [x for x in values if torch.is_tensor(x) and x.is_floating_point()]
    return tensors if real is None else [_without_padding(x, real) for x in tensors]


def _without_padding(x, real):
    added = x.shape[1] - real.shape[1] if x.ndim > 1 and len(x) == len(real) else -1  # It may end on a class token.
    return x[F.pad(real, (0, added), value=True)] if added in (0, 1) else x


def _padded(inputs):
    """The second row is padded on the right, and for text the third on the left."""
    name, given = next(iter(inputs.items()))
    length = max(given.shape[1:3]) if name == "input_values" else given.shape[1]
    mask = torch.ones(len(given), length, dtype=torch.long)
    mask[1, -length // 3 :] = 0
    if name == "input_ids":
        mask[2, : length // 4] = 0
    return {**inputs, "attention_mask": mask}


def _forward(inputs):
    return torch.no_grad()(lambda model: _results(model(**inputs)))


def _backward(inputs):
    def run(model):
        output, mask = model(**copy.deepcopy(inputs)), inputs.get("attention_mask")
        real = None if mask is None else mask.bool()
        if real is not None and (reduced := getattr(output, "attention_mask", None)) is not None:
            real = reduced.bool()  # Speech encoders subsample.
        results = _results(output, real)
        loss = sum(x.nan_to_num(0, 0, 0).clamp(-50, 50).sin().mean() for x in results)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True) if loss.requires_grad else [loss]
        return [*results, torch.cat([gradient.flatten() for gradient in gradients])]

    return run


def _generate(inputs, **options):
    options |= {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "num_beams": 1, "disable_compile": True}
    inputs = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
    return lambda model: list(
        model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits
    )


def _with_image(model, text):
    """The text with as many image tokens in it as the tower makes of a picture."""
    taken, config = inspect.signature(model.forward).parameters, model.config
    for picture in pictures(config, 1):
        with contextlib.suppress(Exception), torch.no_grad():
            assert all(name in taken for name in picture)
            features = getattr(model, "model", model).get_image_features(**picture, return_dict=True).pooler_output
            count = sum(part[..., 0].numel() for part in features)
            ids = torch.cat((text[:1, :5], torch.full((1, count), config.image_token_id), text[:1, 5:]), 1)
            types = {name: (ids == config.image_token_id).long() for name in taken if name.endswith("token_type_ids")}
            model(**(inputs := {"input_ids": ids, **picture, **types}))
            return inputs
    return None


def cases(eager, inputs):
    taken = inspect.signature(eager.forward).parameters
    can_pad = "attention_mask" in taken.keys() - inputs.keys() and len(next(iter(inputs.values()))) == 3
    padded = _padded(inputs) if can_pad else None
    found = {"unpadded": _backward(inputs)}
    if padded:
        found["padded"] = _backward(padded)
    if set(inputs) == {"input_ids"}:
        texts = [{"input_ids": ids.tolist()} for ids in inputs["input_ids"][0].split([3, TOKENS - 8, 5])]
        packed = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(texts)
        del packed["labels"]
        found["packed with bounds"] = _forward(packed)
        positions = {name: packed[name] for name in ("input_ids", "position_ids")}
        found["packed"] = _forward({**positions, **({"use_cache": False} if "use_cache" in taken else {})})
    if eager.can_generate():
        found["cache"] = _generate(inputs)
        if padded:
            left = "input_ids" in inputs  # Text is generated from the rows that are not padded on the right.
            rows = {name: value[::2] if left and torch.is_tensor(value) else value for name, value in padded.items()}
            found["padded cache"], found["static cache"] = (
                _generate(rows),
                _generate(rows, cache_implementation="static"),
            )
        if "input_ids" in inputs and "pixel_values" in taken and (image := _with_image(eager, inputs["input_ids"])):
            found["image"] = _generate(image)
    return found


def _obeying_bounds(_, __, default):
    """Eager attention ignores a collator's bounds, so the oracle adds them to its mask."""

    def attend(module, query, key, value, attention_mask=None, *others, **keywords):
        if (bounds := keywords.get("cu_seq_lens_q")) is not None and query.shape[2] == key.shape[2] == bounds[-1]:
            text = torch.bucketize(torch.arange(key.shape[2]), bounds, right=True)
            apart = torch.where(text[:, None] == text, 0, -torch.inf)[None, None]
            attention_mask = apart if attention_mask is None else attention_mask + apart
        return default(module, query, key, value, attention_mask, *others, **keywords)

    return attend


def _seeded(run, model):
    torch.manual_seed(1)
    return run(model)


def _error(results, expected):
    assert [x.shape for x in results] == [x.shape for x in expected]
    if any(x.numel() and x.isnan().all() for x in expected):  # Agreeing on that would show nothing.
        return torch.inf
    pairs = [
        [y.nan_to_num(1e4, 1e4, -1e4).clamp(-1e4, 1e4).double() for y in pair]
        for pair in zip(results, expected, strict=True)
    ]
    return max(((x - y).norm() / y[y.abs() < 1e4].norm().clamp(min=1e-9)).item() for x, y in pairs)


def _prepare(kind, narrow):
    found, config = shrinking.model_class(kind), shrinking.tiny_config(kind, narrow)
    if (weights := shrinking.count_weights(found, config)) > shrinking.MOST_WEIGHTS:
        raise Untestable(f"it still has {weights:,} weights")
    eager, problem = shrinking.build(found, config, "sdpa" if kind in WITHOUT_EAGER else "eager"), None
    for inputs in candidate_inputs(eager, 3):
        try:
            assert _forward(inputs)(eager)
            return config, eager, inputs
        except Exception as error:
            problem = problem or error
    raise Untestable(f"no input was found for it: {problem!r}")


def compare(kind):
    """Each case's verdict: one of the three above, or what went wrong. Then whether any layer called our function.

    A model that never calls it is compared all the same, since it may use our masks.
    """
    problems = []
    for narrow in (True, False):
        try:
            config, eager, inputs = _prepare(kind, narrow)
            break
        except Exception as error:
            problems.append(error)
    else:
        raise Untestable(repr(problems[0])) from problems[0]
    ours, verdicts = shrinking.build(type(eager), config, "sparsetile"), {}
    ours_called = mock.Mock(wraps=attention_forward)
    for name, run in cases(eager, inputs).items():
        try:
            with mock.patch.object(AttentionInterface, "get_interface", _obeying_bounds):
                expected = _seeded(run, eager)
        except Exception:
            continue
        try:
            with mock.patch.dict(AttentionInterface._global_mapping, sparsetile=ours_called):
                results = _seeded(run, ours)
        except ValueError as error:
            named = any(type(module).__name__ in str(error) for module in ours.modules())
            verdicts[name] = f"{REFUSED}: {error}" if named else repr(error)
            continue
        except Exception as error:
            verdicts[name] = repr(error)
            continue
        verdicts[name] = MATCHES
        if not (error := _error(results, expected)) < TOLERANCE:
            verdicts[name] = f"differs by {error:.1e}"
            with contextlib.suppress(Exception):
                if _error(results, _seeded(run, shrinking.build(type(eager), config, "sdpa"))) < TOLERANCE:
                    verdicts[name] = MATCHES_SDPA
    if not verdicts:
        raise Untestable("eager attention fails in every case")
    return verdicts, ours_called.called
