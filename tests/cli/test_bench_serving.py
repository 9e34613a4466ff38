import json
from pathlib import Path

import pytest
import torch

import sparsetile
from sparsetile.bench.serving import batches, fa3

QUICK = "--repeats 1 --json out.json"
SCHEDULE = """get_scheduler_metadata(int batch_size, int max_seqlen_k, ScalarType qkv_dtype, Tensor seqused_k,
Tensor? leftpad_k, int? page_size) -> Tensor"""
FORWARD = """fwd(Tensor q, Tensor k, Tensor v, Tensor? k_new, Tensor? cu_seqlens_q, Tensor? seqused_k,
int? max_seqlen_q, Tensor? page_table, float softmax_scale, bool is_causal, Tensor? scheduler_metadata) -> Tensor[]"""

pytestmark = pytest.mark.usefixtures("unmeasured_limits")


def written():
    return json.loads(Path("out.json").read_text())


@pytest.fixture
def peer(monkeypatch):
    """Operators that take some of the arguments of vLLM's FlashAttention-3. Collects the dtypes of their queries."""
    dtypes = []

    def forward(q, k, v, new, starts, lengths, longest, table, scale, causal, schedule):
        assert new is None and torch.equal(schedule, lengths)
        dtypes.append(q.dtype)
        places = {"block_table": table, "cu_seqlens_q": starts, "max_seqlen_q": longest}
        return [sparsetile.attention_with_cache(q.bfloat16(), k, v, lengths, scale=scale, causal=causal, **places)]

    monkeypatch.setattr(fa3, "_MODULE", "stand_in_fa3")
    monkeypatch.setattr(fa3, "why_absent", lambda device: None)
    with torch.library._scoped_library("stand_in_fa3", "FRAGMENT") as library:
        library.impl(library.define(SCHEDULE), lambda batch, most, dtype, lengths, *rest: lengths.clone(), "CPU")
        library.impl(library.define(FORWARD), forward, "CPU")
        yield dtypes


def test_a_gpu_gets_the_full_batches():
    found = {suite: batches.build_cases(suite, torch.device("cuda")) for suite in batches.SUITES}
    assert [len(cases) for cases in found.values()] == [7, 5, 1]
    sizes = [(row["batch"], row["queries"]) for row in (case.parameters() for case in found["paged"])]
    assert sizes == [(8, 8), (64, 64), (1, 1), (128, 128), (32, 128), (1, 2048), (129, 2176)]
    assert found["paged"][2].work().bytes == 2**29 + 2**14 and found["fp8"][2].work().bytes == 2**28 + 2**14


@pytest.mark.parametrize("suite", batches.SUITES)
def test_every_batch_is_checked_and_raced(cli, on_cpu, peer, suite):
    ended = cli(f"bench decode --suite {suite} --peers fa3 {QUICK} --plot out.svg")
    assert ended.status == 0 and max(map(len, ended.out.splitlines())) <= 120, ended
    assert [row["case"] for row in written()["rows"]] == list(batches.SUITES[suite])
    assert all(row["error"] < 0.01 and row["vLLM FA3 over ours"] > 0 for row in written()["rows"])
    assert set(peer) == {torch.float8_e4m3fn if suite == "fp8" else torch.bfloat16}


@pytest.mark.parametrize(
    ("options", "ignored"),
    [("paged --cases chunk", "causal"), ("fp8 --cases speculative", "causal"), ("sparse", "block_mask")],
)
def test_a_kernel_that_ignores_a_mask_gets_no_time(cli, on_cpu, monkeypatch, options, ignored):
    right = sparsetile.attention_with_cache

    def wrong(*tensors, **keywords):
        return right(*tensors, **{name: value for name, value in keywords.items() if name != ignored})

    monkeypatch.setattr(sparsetile, "attention_with_cache", wrong)
    assert cli(f"bench decode --suite {options} {QUICK}").status == 1
    assert [row["status"] for row in written()["rows"]] == ["wrong result"]


def test_a_choice_that_ignores_the_queries_gets_no_time(cli, on_cpu, monkeypatch):
    right = sparsetile.select_decoding_blocks
    monkeypatch.setattr(sparsetile, "select_decoding_blocks", lambda q, *rest, **named: right(0 * q, *rest, **named))
    assert cli(f"bench decode --suite sparse {QUICK}").status == 1 and "favour" in written()["rows"][0]["detail"]


def test_the_library_is_found_inside_vllm_or_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(fa3, "_MODULE", "_damaged_fa3")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "vllm" / "vllm_flash_attn").mkdir(parents=True)
    (tmp_path / "vllm" / "__init__.py").write_text("raise RuntimeError('imported')")
    assert fa3.why_absent(torch.device("cuda")) == "is not installed (pip install vllm)"
    for folder in (tmp_path / "vllm" / "vllm_flash_attn", tmp_path):
        (folder / "_damaged_fa3.abi3.so").touch()
        monkeypatch.syspath_prepend(tmp_path)  # Python forgets what the folder held.
        assert Path(fa3._library()).parent == folder
        assert fa3.why_absent(torch.device("cuda")).startswith("cannot be loaded")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--cases mixed", "needs --suite"),
        ("--suite fp8 --cases mixed", "--cases takes any of 8x1024"),
        ("--suite paged --lengths 64 --precision bf16", "takes no --lengths or --precision"),
        ("--suite paged --heads 3", "multiple of --kv-heads"),
        ("--suite paged --peers fa4", "--peers takes none, or any of fa3"),
    ],
)
def test_a_bad_option_is_refused(cli, on_cpu, options, message):
    ended = cli(f"bench decode {options}")
    assert ended.status == 2 and message in ended.err


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", ["paged --cases 8x1024,mixed", "fp8 --cases 8x1024", "sparse --heads 4 --kv-heads 1"]
)
def test_a_gpu_replays_graphs(cli, options):
    ended = cli(f"bench decode --suite {options} {QUICK}")
    assert ended.status == 0 and all(row["cuda_graph"] and row["backend"] != "torch" for row in written()["rows"]), (
        ended
    )
