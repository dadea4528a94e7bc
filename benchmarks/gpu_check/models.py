"""Right answers: the causality test on each format, and the packed kernels against plain torch."""

from benchmarks.gpu_check.bench import FORMATS, Bench, isolated, settled

_MOST_KL = 1e-3


def check(bench: Bench) -> None:
    for name in FORMATS:
        with bench.session(bench.model(name), tokens=1) as session:
            # The worker runs the causality test after every load, and refuses a model that fails it.
            snapshot = settled(session, may_fail=True)
        model, failure = snapshot.model, snapshot.failure
        detail = f"{model.precision}, {model.attention}" if model else failure.message if failure else ""
        bench.report.check(f"{name} loads and is causal", model is not None, detail)
    for kind, bits in (("exl2", 8), ("exl2", 4), ("gptq", 4)):
        found = isolated(
            "packed_divergence", bench.work, "TOY" if bench.toy else "SMALL", bench.tokenizer, kind, bits
        )
        detail = ", ".join(f"KL {kl:.1e} over {length} tokens" for length, kl in found.items())
        bench.report.check(
            f"{kind} {bits}-bit matches its dequantized weights",
            all(kl < _MOST_KL for kl in found.values()),
            detail,
        )
