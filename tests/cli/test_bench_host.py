import json
from pathlib import Path

import pytest

import sparsetile
from sparsetile.bench import host

QUICK = "--repeats 2 --json out.json"


def rows():
    return json.loads(Path("out.json").read_text())["rows"]


def spoil(monkeypatch, owner, name):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **options: right(*arguments, **options) * 1.2)


def test_every_call_is_checked_and_timed_beside_pytorchs(cli, on_cpu):
    pytest.importorskip("transformers")
    ended = cli(f"bench host {QUICK} --plot out.svg")
    assert ended.status == 0 and max(map(len, ended.out.splitlines())) <= 120, ended
    assert [(row["call"], row["case"], row["fastest_peer"]) for row in rows()] == [
        (case.call, case.case, case.peer) for case in host.CASES
    ]
    for row in rows():
        assert (row["backend"], row["timed_calls"], row["share_of_limit"]) == ("torch", 2, None)
        assert row["ours over peer"] == pytest.approx(row["us"] / row["peer_us"])
        assert f"{row['ours over peer']:.2f}" in ended.out
    assert "Our time over the peer" in Path("out.svg").read_text()


def test_a_growing_cache_never_repeats_a_length(cli, on_cpu, monkeypatch):
    right, seen = sparsetile.attention_with_cache, []

    def record(q, k_cache, v_cache, cache_seqlens, **new):
        assert int(cache_seqlens) + bool(new) == k_cache.shape[1]
        seen.append((k_cache.shape[1], bool(new)))
        return right(q, k_cache, v_cache, cache_seqlens, **new)

    monkeypatch.setattr(sparsetile, "attention_with_cache", record)
    assert cli(f"bench host --calls attention_with_cache --peers none {QUICK} --plot out.png").status == 0
    assert seen == [(length, new) for new in (False, True) for length in (*[64] * 5, *range(65, 70))]


@pytest.mark.parametrize("call", [call for call in host.CALLS if not call.startswith("generate")])
def test_a_wrong_result_gets_no_time(cli, on_cpu, monkeypatch, call):
    spoil(monkeypatch, *((getattr(sparsetile, call), "forward") if call[0].isupper() else (sparsetile, call)))
    assert cli(f"bench host --calls {call} {QUICK}").status == 1
    assert all(row["status"] == "wrong result" and "us" not in row for row in rows())


def test_generate_with_wrong_attention_gets_no_time(cli, on_cpu, monkeypatch):
    functions = pytest.importorskip("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS
    # Undoing a `setitem` on `functions` would leave an override behind, which hides what later tests register.
    wrong = {"sparsetile": lambda module, q, *_, **__: (q.transpose(1, 2), None)}
    monkeypatch.setattr(functions, "_local_mapping", wrong)
    assert cli(f"bench host --calls generate {QUICK}").status == 1 and rows()[0]["status"] == "wrong result"


@pytest.mark.parametrize(
    ("call", "layer"), [("generate_pruned", "SparseLinear"), ("generate_experts", "QuantizedExperts")]
)
def test_generate_with_a_wrong_layer_gets_no_time(cli, on_cpu, monkeypatch, call, layer):
    pytest.importorskip("transformers")
    spoil(monkeypatch, getattr(sparsetile, layer), "forward")
    assert cli(f"bench host --calls {call} {QUICK}").status == 1 and rows()[0]["status"] == "wrong result"


def test_without_transformers_generate_is_named_as_absent(cli, on_cpu, monkeypatch):
    monkeypatch.setattr(host, "find_spec", lambda name: None)
    monkeypatch.setattr(host, "CASES", [case for case in host.CASES if case.call in ("softmax", "generate")])
    ended = cli(f"bench host {QUICK}")
    assert ended.status == 0 and "Absent: transformers is not installed" in ended.out and len(rows()) == 1
    refused = cli("bench host --calls generate")
    assert refused.status == 2 and "pip install transformers" in refused.err


@pytest.mark.gpu
def test_runs_on_the_gpu(cli):
    ended = cli(f"bench host --calls attention,attention_with_cache,softmax {QUICK}")
    assert ended.status == 0 and all(row["backend"] != "torch" and row["peer_us"] > 0 for row in rows()), ended
