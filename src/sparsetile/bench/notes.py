"""What there is to say of a report beside its table, as lines of text."""

from collections import Counter

from sparsetile.bench.columns import cell, outcome
from sparsetile.bench.results import Report, Status, describe


def ratio_lines(report: Report) -> list[str]:
    return [
        f"{name} / ours: geometric mean {ratio.geometric_mean:.3f}, minimum {ratio.minimum:.3f}, "
        f"maximum {ratio.maximum:.3f} ({cases(ratio.cases)})"
        for name, ratio in report.ratios().items()
    ]


def cases(count: int) -> str:
    return f"{count} case{'' if count == 1 else 's'}"


def notes(report: Report) -> list[str]:
    notes, limits = [], report.limits
    if kernels := Counter(row.dense.fastest()[0] for row in report.rows if row.dense):
        notes.append("Dense baseline: " + ", ".join(f"{name} ({cases(n)})" for name, n in kernels.items()))
    if limits.copy_gbps:
        rates = "".join(f", {name} product {cell(rate)} TFLOP/s" for name, rate in limits.matmul_tflops.items())
        notes.append(f"Limit: copy {cell(limits.copy_gbps)} GB/s{rates}")
    if graphed := sum(bool(row.measurement and row.measurement.ours.graph) for row in report.rows):
        notes.append(f"Every contender was replayed from a CUDA graph in {cases(graphed)}")
    left_out = Counter(pair for row in report.rows for pair in row.left_out.items())
    notes += [f"Left out of {cases(n)}: {name} {reason}" for (name, reason), n in left_out.items()]
    notes += [f"Absent: {name} {reason}" for name, reason in report.absent.items()]
    return notes


def failures(report: Report) -> list[str]:
    varying = report.varying_parameters()
    return [
        f"{describe(row.parameters, varying)}: {row.status}: {row.detail}"
        for row in report.rows
        if row.status != Status.OK
    ]


def losses(report: Report) -> list[str]:
    """Every case in which a peer, or dense attention, is faster than ours."""
    lines, varying = [], report.varying_parameters()
    for record in report.measured():
        rivals = {record.get("fastest_peer"): record.get("fastest peer over ours")}
        rivals[f"dense {record.get('dense_kernel')}"] = record.get("speedup")
        lines += [
            f"{describe(record if varying else report.shared_parameters(), varying)}: {gain:.2f} of the speed of {name}"
            for name, gain in rivals.items()
            if outcome(gain) == "loss"
        ]
    return lines
