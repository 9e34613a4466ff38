"""Pruning and the bitmask format, from their definitions, slowly and in float64."""

import copy

import torch


def keep_best_two(weight, scores):
    pruned = weight.clone()
    for row in range(len(weight)):
        for first in range(0, weight.shape[1], 4):
            group = range(first, min(first + 4, weight.shape[1]))
            pruned[row, sorted(group, key=lambda column: -scores[row, column].item())[2:]] = 0
    return pruned


def magnitude(weight, x):
    return keep_best_two(weight, weight.abs())


def wanda(weight, x):
    return keep_best_two(weight, weight.double().abs() * x.double().norm(dim=0))


def sparsegpt(weight, x):
    """Optimal brain surgeon, with a fresh inverse over the columns that are still free for each column."""
    w, gram, columns = weight.double().clone(), x.double().T @ x.double(), weight.shape[1]
    gram += 0.01 * gram.diagonal().mean() * torch.eye(columns)
    inverse_rows = [torch.linalg.inv(gram[j:, j:])[0] for j in range(columns)]
    for first in range(0, columns, 4):
        group = range(first, min(first + 4, columns))
        costs = torch.stack([w[:, j] ** 2 / inverse_rows[j][0] for j in group], 1)
        removed = keep_best_two(torch.ones_like(costs), costs) == 0
        for j in group:
            rows = removed[:, j - first]
            w[rows, j:] -= torch.outer(w[rows, j] / inverse_rows[j][0], inverse_rows[j])
            w[rows, j] = 0
    return w.to(weight.dtype)


@torch.no_grad()
def prune_in_stages(model, stages, batches, rule):
    """A pruned copy. Each stage lists layers, whose inputs come from running the whole model as it then is."""
    model = copy.deepcopy(model).eval()
    for names in stages:
        seen = {model.get_submodule(name): [] for name in names}
        hooks = [
            layer.register_forward_pre_hook(lambda _, args, xs=xs: xs.append(args[0].flatten(0, -2).clone()))
            for layer, xs in seen.items()
        ]
        for batch in batches:
            model(batch)
        for hook, (layer, xs) in zip(hooks, seen.items(), strict=True):
            hook.remove()
            weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
            weight.copy_(rule(weight, torch.cat(xs)))
    return model


def to_bitmask(name, weight):
    """The entries of one layer in a `sparse-24-bitmask` checkpoint."""
    rows, columns = weight.shape
    values, mask = [], [[0] * -(-columns // 8) for _ in range(rows)]
    for row, numbers in enumerate(weight.float().tolist()):
        for first in range(0, columns, 4):
            for column in sorted(sorted(range(first, first + 4), key=lambda c, n=numbers: n[c] == 0)[:2]):
                values.append(numbers[column])
                mask[row][column // 8] |= 1 << column % 8
    return {
        f"{name}.compressed": torch.tensor(values).view(rows, -1).to(weight.dtype),
        f"{name}.bitmask": torch.tensor(mask, dtype=torch.uint8),
        f"{name}.shape": torch.tensor([[rows], [columns]]),
    }
