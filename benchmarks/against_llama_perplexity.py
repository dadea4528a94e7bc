"""Compares the race's quality figures with llama-perplexity's, on the same files and text.

Usage: python -m benchmarks.against_llama_perplexity PATH/TO/llama-perplexity. Exits with 1 on a mismatch.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.contenders import PROGRAM, model_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTS = ("F16", "Q8_0", "Q4_K_M", "Q4_0")
TEXT = Path(__file__).parents[1] / "models/scoring_text.txt"
_THEIR_FIGURES = {
    "kl_mean": r"Mean +KLD: +([\d.]+)",
    "perplexity": r"Mean PPL\(Q\) +: +([\d.]+)",
    "top1_agreement": r"Same top p: +([\d.]+)",
}


def main(program: str) -> int:
    files = [str(model_file(MODEL, quant)) for quant in QUANTS]
    race = [*PROGRAM, "race", *files, "--text", str(TEXT), "--max-tokens", "4", "--json"]
    lanes = json.loads(subprocess.run(race, capture_output=True, check=True).stdout)["lanes"]
    mismatches = 0
    with tempfile.TemporaryDirectory() as scratch:
        shared = [
            program,
            "--no-escape",
            "-f",
            str(TEXT),
            "-c",
            "512",
            "--kl-divergence-base",
            f"{scratch}/base",
        ]
        # From 32 tokens on, a BLAS build unpacks the weights and skips the rounding of activations to 8 bits,
        # which every decode step does. Small passes keep it on the kernels that generate.
        shared += ["-ub", "16"]
        subprocess.run([*shared, "-m", files[0]], capture_output=True, check=True)
        for quant, file, lane in list(zip(QUANTS, files, lanes, strict=True))[1:]:
            done = subprocess.run(
                [*shared, "-m", file, "--kl-divergence"], capture_output=True, text=True, check=True
            )
            for key, pattern in _THEIR_FIGURES.items():
                ours, theirs = lane["quality"][key], float(re.findall(pattern, done.stdout + done.stderr)[-1])
                if key == "top1_agreement":
                    theirs /= 100
                agrees = abs(ours - theirs) <= (0.02 if key == "top1_agreement" else 0.1 * theirs)
                mismatches += not agrees
                print(
                    f"{'ok' if agrees else 'MISMATCH'}  {quant} {key}: ours {ours:.4g}, theirs {theirs:.4g}"
                )
    return int(mismatches > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
