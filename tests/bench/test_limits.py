import pytest
import torch

from sparsetile.bench import runner
from sparsetile.bench.attention.cases import Case, make_problem
from sparsetile.bench.limits import Limits, Work
from sparsetile.bench.results import Report
from sparsetile.bench.timing import Effort

CPU = torch.device("cpu")


def test_work_without_arithmetic_measures_no_gemm():
    limits = Limits(CPU, copy_gbps=1000.0)
    assert limits.least_ms(Work(0, 1e9, torch.float32)) == pytest.approx(1) and limits.matmul_tflops == {}


@pytest.mark.parametrize(
    ("dtype", "precision", "variable", "expected"),
    [
        (torch.float32, None, "", ("float32", torch.float32, "ieee")),
        (torch.float32, "tf32", "", ("tf32", torch.float32, "tf32")),
        (torch.float32, "fp16", "", ("float16", torch.float16, "ieee")),
        (torch.float32, None, "bf16", ("bfloat16", torch.bfloat16, "ieee")),
        (torch.bfloat16, "ieee", "", ("float32", torch.float32, "ieee")),
    ],
)
def test_a_gpus_limit_follows_the_precision(monkeypatch, dtype, precision, variable, expected):
    monkeypatch.setenv("SPARSETILE_ATTENTION_PRECISION", variable)
    problem, matmul = make_problem(Case(1, 16, 1, 8, dtype, precision=precision), CPU), torch.backends.cuda.matmul
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cuda", True)
        trial = runner.Trial(problem.work(), lambda: lambda: None)
    before, measured = matmul.fp32_precision, []
    monkeypatch.setattr(Limits, "_measure_matmul", lambda _, d: measured.extend([d, matmul.fp32_precision]) or 1.0)
    report = Report("Test", {}, Limits(CPU, copy_gbps=1.0))
    runner.run([runner.Job({}, [lambda: trial])], report, Effort(repeats=1))
    assert (*report.limits.matmul_tflops, *measured) == expected and matmul.fp32_precision == before


@pytest.mark.parametrize(("capability", "rate"), [((8, 0), 1400.0), ((9, 0), 1500.0)])
def test_the_8_bit_limit_is_the_faster_gemm_that_the_gpu_has(monkeypatch, capability, rate):
    rates = {torch.int8: 1400.0, torch.float8_e4m3fn: 1500.0}
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(Limits, "_measure_gemm", lambda self, dtype: rates[dtype])
    assert Limits(torch.device("cuda"), 1.0).least_ms(Work(1e9, 0, torch.int8)) == pytest.approx(1 / rate)


@pytest.mark.gpu
def test_tf32_is_measured_on_tensor_cores(device):
    limits = Limits(device, copy_gbps=1.0)
    ieee_ms, tf32_ms = (limits.least_ms(Work(1e12, 0, torch.float32, tf32)) for tf32 in (False, True))
    assert tf32_ms < ieee_ms
