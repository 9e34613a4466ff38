"""Calibrated settings in use, and their file. The oracle is a `top_p` that is given by hand."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

from sparsetile.integrations.diffusers import DiffusionSettings, sparse_attention
from tests.integrations.diffusers.test_wan import _exact_convolutions  # noqa: F401
from tests.integrations.diffusers.tiny import BLOCK, CLOSE, ROWS, build, settings_for, sparse_run

VERSION_1 = Path(__file__).with_name("settings-version-1.json")


@pytest.mark.parametrize("kind", ["wan", "flux"])
def test_each_timestep_gets_the_row_of_its_range(device, kind):
    case = build(kind, device)
    for timestep, row in ((1000, 0), (750, 0), (749, 1), (250, 1), (0, 2)):
        given = {"timestep": torch.full((2,), timestep / (1000 if kind == "flux" else 1), device=device)}
        with sparse_attention(case.model, "pooled", top_p=ROWS[row], block_size=BLOCK) as by_hand:
            expected = case.run(**given)
        with sparse_attention(case.model, settings=settings_for(case.model)) as calibrated:
            assert torch.equal(case.run(**given), expected)
        assert calibrated.density == by_hand.density < 1


def test_a_control_block_has_its_own_table_and_layers_and_dense_above_still_apply(device):
    case = build("vace", device)
    settings = dataclasses.replace(settings_for(case.model), top_p=[[ROWS, [[1, 1]] * 3]])
    control, main = sparse_run(case, settings=settings)[2]
    assert control.all() and not main.all()
    for limit in ({"layers": []}, {"dense_above": 400}):
        torch.testing.assert_close(sparse_run(case, settings=settings, **limit)[0], case.run(), **CLOSE)


@pytest.mark.exhaustive
def test_all_timesteps_and_repeated_blocks_share_one_graph(device):
    case = build("qwen", device)
    sparse_attention(case.model, settings=dataclasses.replace(settings_for(case.model), top_p=[[ROWS, ROWS[::-1]]]))
    timesteps = torch.tensor([[0.9] * 2, [0.5] * 2, [0.1] * 2], device=device)
    expected = [case.run(timestep=timestep) for timestep in timesteps]
    for whole in (True, False):
        torch.compiler.reset()
        model = torch.compile(case.model, fullgraph=True, backend="eager") if whole else case.model
        if not whole:
            model.compile_repeated_blocks(fullgraph=True, backend="eager")
        with torch._dynamo.config.patch(recompile_limit=1):
            torch.testing.assert_close([case.run(model, timestep=t.clone()) for t in timesteps], expected, **CLOSE)


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_timestep_after_the_model_has_moved(device):
    case = build("wan", device)
    sparse_attention(case.model.cpu(), settings=settings_for(case.model))
    case.model.to(device)
    expected = case.run(timestep=case.inputs["timestep"] + 400)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = case.run()
    case.inputs["timestep"] += 400
    graph.replay()
    torch.testing.assert_close(out, expected)


def test_the_first_version_opens_whole_and_saving_replaces_nothing(tmp_path):
    settings, file = dataclasses.replace(settings_for(build("wan").model), window=(None, 0, 1)), tmp_path / "s.json"
    assert DiffusionSettings.load(VERSION_1) == settings
    settings.save(file)
    assert DiffusionSettings.load(file) == settings
    with pytest.raises(FileExistsError):
        settings.save(file)
    file.write_text(VERSION_1.read_text(), "utf-16", newline="\r\n")
    assert DiffusionSettings.load(file) == settings


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "its version is 2"),
        ({"format": "sparsetile-prefill-settings"}, 'no "format"'),
        ({"boundaries": [[250, 750]]}, "must fall"),
        ({"boundaries": [[500]]}, "needs 2 rows"),
        ({"boundaries": []}, "one entry for each transformer"),
        ({"top_p": [[]]}, "needs 3 rows"),
        ({"top_p": [[[[1, 1], [1, 0], [1, 1]]]]}, r"top_p\[0\]\[0\]\[1\]\[1\] must be above 0"),
        ({"top_p": [[[[1, 1], [1], [1, 1]]]]}, "same number of heads"),
        ({"top_p": [ROWS]}, r"top_p\[0\]\[0\]\[0\] must be a list"),
        ({"window": [1, 2]}, "window must be"),
        ({"top_p": [[[[1]] * 3]]}, "calibrated for WanTransformer3DModel with 1 attention modules of 1 heads"),
        ({"models": ["FluxTransformer2DModel"]}, "calibrated for Flux.*but got Wan"),
        ({"models": ["A", "B"], "boundaries": [[], []], "top_p": [[[[1]]]] * 2}, "pass the whole pipeline"),
    ],
)
def test_a_bad_or_foreign_file_is_refused(tmp_path, change, cause):
    (file := tmp_path / "s.json").write_text(json.dumps(json.loads(VERSION_1.read_text()) | change))
    with pytest.raises(ValueError, match=cause):
        sparse_attention(build("wan").model, settings=file)


@pytest.mark.parametrize("given", [{"top_k": 2}, {"method": "window"}, {"block_size": 32}, {"window": (1, 1, 1)}])
def test_settings_overrule_no_argument_silently(given):
    with pytest.raises(ValueError, match=f"{next(iter(given))} cannot be given with settings"):
        sparse_attention(build("wan").model, settings=VERSION_1, **given)
