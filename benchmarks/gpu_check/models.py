"""The 7B-shaped model loads in each format, and passes the causality test."""

from benchmarks.gpu_check.bench import Bench, settled


def check(bench: Bench) -> None:
    for name, folder in zip(bench.formats, bench.models(*bench.formats), strict=True):
        with bench.session(folder, tokens=1) as session:
            # The worker runs the causality test after every load, and refuses a model that fails it.
            snapshot = settled(session, may_fail=True)
        model, failure = snapshot.model, snapshot.failure
        detail = f"{model.precision}, {model.attention}" if model else failure.message if failure else ""
        bench.report.check(f"{name} loads and is causal", model is not None, detail)
