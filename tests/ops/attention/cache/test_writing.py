"""`write_cache` puts each token in its slot, and touches nothing else."""

import math

import pytest
import torch

from sparsetile import write_cache
from tests.faults import noting
from tests.ops.attention.cache.caches import FP8, check_writing, same

PAGES, PAGE, HEADS, DIM = 5, 16, 2, 16

LAYOUTS = {
    "apart": lambda make: list(make(2, PAGES, PAGE, HEADS, DIM)),
    "halves of a row": lambda make: make(PAGES, PAGE, HEADS, 2 * DIM).chunk(2, 3),
    "halves, heads first": lambda make: make(PAGES, HEADS, PAGE, 2 * DIM).transpose(1, 2).chunk(2, 3),
    "channels first": lambda make: list(make(2, PAGES, HEADS, DIM, PAGE).permute(0, 1, 4, 2, 3)),
}


def caches_of(device, dtype=torch.float16, layout="apart"):
    return LAYOUTS[layout](lambda *shape: torch.randn(shape, device=device).to(dtype))


def tokens_of(device, count=37):
    """k and v are views of one projection. Every fifth token is skipped."""
    slots = torch.randperm(PAGES * PAGE, device=device)[:count]
    slots[::5] = -1
    return *torch.randn(count, 3, HEADS, DIM, device=device).half().unbind(1)[1:], slots


def scales_of(device, dtype=FP8):
    return (torch.tensor([0.003, 1.5], device=device), 0.3) if dtype == FP8 else ()


@pytest.mark.parametrize("dtype", [torch.float16, FP8])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, device, layout, dtype):
    check_writing(caches_of(device, dtype, layout), *tokens_of(device), *scales_of(device, dtype))


def test_odd_sizes_and_strided_slots(backend, device):
    caches = [torch.zeros(3, 7, 3, dim, device=device) for dim in (5, 33)]
    k, v = (torch.randn(10, 3, dim, device=device) for dim in (5, 33))
    check_writing(caches, k, v, torch.randperm(20, device=device).int()[::2])


def test_nothing_to_write(backend, device):
    k, v, slots = tokens_of(device)
    check_writing(caches_of(device), k[:0], v[:0], slots[:0])
    check_writing([cache[:0] for cache in caches_of(device)], k, v, slots.fill_(-1))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
@pytest.mark.parametrize("scale", [1.0, 0.37])
def test_every_fp16_number_is_rounded_and_saturated(backend, device, scale):
    k = torch.arange(-(2**15), 2**15, device=device).short().view(torch.float16).view(128, 1, 512)
    caches = list(torch.zeros(2, 8, 16, 1, 512, device=device).to(FP8))
    check_writing(caches, k, k, torch.arange(128, device=device), scale, scale / 64)


@pytest.mark.parametrize("slot", [-2, PAGES * PAGE, 2**32 + 1, -(2**63)])
@pytest.mark.usefixtures("unchecked")
def test_a_bad_slot_writes_nothing(backend, device, slot):
    buffer = torch.zeros(2, PAGES + 2, PAGE, HEADS, DIM, device=device).half()
    k, v, slots = tokens_of(device)
    slots[21] = slot
    with noting("write_cache was given slots that the cache does not have"):
        check_writing(list(buffer[:, 1:-1]), k, v, slots)
    assert not buffer[:, [0, -1]].any()


@pytest.mark.parametrize("value", [0.0, -1.0, math.inf, math.nan])
@pytest.mark.usefixtures("unchecked")
def test_a_bad_scale_stores_nan_for_its_head(backend, device, value):
    caches, tokens, (k_scale, v_scale) = caches_of(device, FP8), tokens_of(device), scales_of(device)
    check_writing(caches, *tokens, k_scale, v_scale)
    expected, slots = [cache.float() for cache in caches], tokens[2]
    expected[0].flatten(0, 1)[slots[slots >= 0], 1], k_scale[1] = math.nan, value
    with noting("write_cache was given a k_scale that is not finite and positive"):
        write_cache(*caches, *tokens, k_scale=k_scale, v_scale=v_scale)
    assert all(map(same, caches, expected))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"slots": torch.tensor([0, 80])}, ValueError, r"slots\[1\] must be -1 or one of the cache's 80 slots, got 80"),
        ({"slots": torch.tensor([[0, 1]])}, ValueError, r"slots must have shape \(tokens,\)"),
        ({"slots": torch.tensor([0.0, 1.0])}, TypeError, "slots must have dtype"),
        ({"slots": torch.tensor([0])}, ValueError, r"k must have shape \(1, 2, 16\)"),
        ({"v": torch.zeros(2, 2, 8).half()}, ValueError, r"v must have shape \(2, 2, 16\)"),
        ({"v": torch.zeros(2, 2, 16)}, TypeError, "v must have dtype torch.float16"),
        ({"k_cache": torch.zeros(5, 16, 2, 16)}, TypeError, "k_cache must have dtype torch.float16 or"),
        ({"v_cache": torch.zeros(16).half().expand(5, 16, 2, 16)}, ValueError, "v_cache is written to"),
        ({"k_scale": 0.5}, ValueError, "k_scale is for a cache of"),
    ],
)
def test_refusals(changes, error, message):
    caches = caches_of("cpu")
    call = dict(zip(("k_cache", "v_cache", "k", "v", "slots"), (*caches, *tokens_of("cpu", 2)), strict=True))
    before = torch.stack(caches)
    with pytest.raises(error, match=message):
        write_cache(**call | changes)
    assert torch.equal(torch.stack(caches), before)


def test_it_is_one_launch(launches):
    write_cache(*caches_of("cpu", FP8, "halves, heads first"), *tokens_of("cpu"), k_scale=torch.ones(()))
    assert [launch.kernel.name for launch in launches] == ["sparsetile_write_cache"]


def test_opcheck(device, calls_run):
    write_cache(*[cache.clone() for cache in caches_of(device)], *tokens_of(device))
    results = torch.library.opcheck(torch.ops.sparsetile.write_cache_.default, tuple(calls_run[0][1]))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [torch.float16, FP8])
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_a_compiled_call_writes_to_the_halves_of_one_tensor(device, dtype, compiler):
    buffer = torch.randn(PAGES, HEADS, PAGE, 2 * DIM, device=device).to(dtype)

    @torch.compile(fullgraph=True, backend=compiler)
    def write(*tokens, **scales):
        write_cache(*buffer.transpose(1, 2).chunk(2, 3), *tokens, **scales)

    torch.compiler.reset()
    for count in (37, 9, 20):
        arguments = buffer.transpose(1, 2).chunk(2, 3), *tokens_of(device, count), *scales_of(device, dtype)
        check_writing(*arguments, function=lambda _k, _v, *tokens, **scales: write(*tokens, **scales))


def test_autocast_and_gradients_are_no_obstacle(device):
    caches, (k, v, slots) = caches_of(device), tokens_of(device)
    with torch.autocast(device.type, torch.bfloat16):
        check_writing(caches, k.float().requires_grad_(), v, slots)
    assert not caches[0].requires_grad


@pytest.mark.gpu
def test_a_graph_replays_with_new_slots(device):
    arguments, graph = (caches_of(device, FP8), *tokens_of(device), *scales_of(device)), torch.cuda.CUDAGraph()
    check_writing(*arguments)
    with torch.cuda.graph(graph):
        write_cache(*arguments[0], *arguments[1:4], k_scale=arguments[4], v_scale=arguments[5])
    arguments[3].copy_(tokens_of(device)[2])
    check_writing(*arguments, function=lambda *tensors, **scales: graph.replay())
