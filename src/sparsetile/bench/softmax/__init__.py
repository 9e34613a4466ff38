"""The benchmark of softmax and its backward pass."""
