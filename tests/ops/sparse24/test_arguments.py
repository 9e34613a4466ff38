import pytest
import torch

from sparsetile import compress_2_4, sparse_linear, sparse_matmul, use_backend

W = compress_2_4(torch.zeros(6, 8, dtype=torch.float16))
W8 = compress_2_4(torch.zeros(6, 8, dtype=torch.int8))
X, C = torch.ones(3, 8).half(), torch.ones(6, 3).half()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sparse_linear(X, W.to_dense()), TypeError, "weight must be a SparseWeight"),
        (lambda: sparse_linear([1.0], W), TypeError, "x must be a tensor"),
        (lambda: sparse_linear(X.float(), W), TypeError, "x must have dtype torch.float16.*float32"),
        (lambda: sparse_linear(X.to("meta"), W), ValueError, "x must be on cpu .*got meta"),
        (lambda: sparse_linear(X.T, W), ValueError, r"\(\.\.\., 8\).*\(8, 3\)"),
        (lambda: sparse_linear(X[0, 0], W), ValueError, "x must have shape"),
        (lambda: sparse_linear(X[0].expand(2**31, 8), W), ValueError, r"at most 2\*\*30"),
        (lambda: sparse_linear(X, W, X[0]), ValueError, r"bias must have shape \(6,\)"),
        (lambda: sparse_linear(X, W, x_scale=torch.ones(6)), ValueError, r"x_scale.*\(3,\)"),
        (lambda: sparse_linear(X, W, weight_scale=2.0), TypeError, "weight_scale must be a tensor"),
        (lambda: sparse_linear(X, W, x_scale=torch.ones(3, requires_grad=True)), ValueError, "detach"),
        (lambda: sparse_linear(X, W, activation="tanh"), ValueError, "silu, gelu, gelu_tanh, relu"),
        (lambda: sparse_linear(X, W, out_dtype=torch.int32), TypeError, "int32 is for int8"),
        (lambda: sparse_matmul(W8, X.T.char(), alpha=0.5, out_dtype=torch.int32), TypeError, "int32 is for int8"),
        (lambda: sparse_matmul(W, X), ValueError, r"b must have shape \(8, n\)"),
        (lambda: sparse_matmul(W, X.T, beta=1), ValueError, "c must be given"),
        (lambda: sparse_matmul(W, X.T, c=C.T, beta=1), ValueError, r"c must have shape \(6, 3\)"),
        (lambda: sparse_matmul(W, X.T, alpha=torch.ones(())), TypeError, "alpha must be a Python number"),
        (lambda: sparse_matmul(W, X.T, out=C, out_dtype=torch.float32), TypeError, "but out is"),
        (lambda: sparse_linear(X.to_sparse(), W), TypeError, "x must be a dense tensor"),
        (lambda: sparse_linear(X, W, activation=["relu"]), ValueError, "activation must be None or one of"),
        (lambda: sparse_matmul(W, X.T, out=C.as_strided((6, 3), (2, 1))), ValueError, "out is written to, so its"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("name", ["hopper", "portable"])
def test_a_forced_back_end_does_not_fall_back(name):
    with use_backend(name), pytest.raises(ValueError, match=f"{name} back end was forced.*cpu tensors"):
        sparse_linear(X, W)
