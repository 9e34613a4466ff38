"""Quantises a mixture-of-experts model's experts to int8 and to fp8, and prints the perplexity of each beside bf16's.

Calibration and evaluation read different windows of the text. Each quantised model is saved and loaded again before it
is measured.

    python examples/quantize_moe.py book.txt
"""

import argparse
import tempfile
from pathlib import Path

import torch
from evaluation import load_model, perplexity, positive, read_windows

from sparsetile.integrations.transformers import quantize_experts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=positive, default=1024, help="in a window")
    parser.add_argument("--windows", type=positive, default=4, help="to calibrate on; twice as many are measured")
    arguments = parser.parse_args()
    _, windows = read_windows(arguments.text, arguments.model, 3 * arguments.windows, arguments.tokens)
    calibration, measured = windows[1::3], torch.cat((windows[0::3], windows[2::3]))

    print(f"{'experts':<8}{'model size':>12}{'perplexity':>12}{'change':>9}")
    baseline = None
    for name, dtype in (("bf16", None), ("int8", torch.int8), ("fp8", torch.float8_e4m3fn)):
        model = load_model(arguments.model)
        with tempfile.TemporaryDirectory() as folder:
            if dtype is not None:
                quantize_experts(model, calibration.split(1), dtype=dtype)
                model.save_pretrained(folder)
                del model
                model = load_model(folder)
            size, result = model.get_memory_footprint() / 1e9, perplexity(model, measured)
            del model
        baseline = baseline or result
        print(f"{name:<8}{size:9.2f} GB{result:12.3f}{result / baseline - 1:+9.2%}", flush=True)


if __name__ == "__main__":
    main()
