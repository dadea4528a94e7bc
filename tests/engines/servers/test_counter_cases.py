"""Traffic under speculation, parallelism, priorities and shared caches."""

import re

import pytest
from pytest import approx

from gputop_llm.core.folds.traffic import batch_text
from gputop_llm.engines.servers.counters import Counters, Slot
from gputop_llm.engines.servers.meter import Meter
from tests.engines.servers.cases import (
    KV_BYTES,
    PARAMETERS,
    WEIGHT_BYTES,
    phase_of,
    scrapes,
    served_model,
    traffic_of,
)


def without(pattern, pages):
    return [re.sub(rf"(?m)^.*{pattern}.*\n", "", page) for page in pages]


@pytest.mark.parametrize(
    ("case", "tok_s", "running", "waiting", "context"),
    [
        ("sglang-tp", 140, 4, 1, 2000),
        ("sglang-dp-attention", 1120, 32, 8, 2000),
        ("sglang-priority", 480, 12, 5, 1000),
        ("sglang-speculation", 300, 2, 0, 800),
        ("vllm-speculation", 300, 2, 0, 800),
        ("vllm-plain", 320, 8, 0, 1600),
        ("vllm-dp", 1280, 32, 0, 1600),
        ("vllm-hybrid", 400, 16, 0, 640),
        ("vllm-shared-prefix", 400, 16, 0, 4096),
    ],
)
def test_rate_queue_and_context(case, tok_s, running, waiting, context):
    seen = traffic_of(scrapes(case))
    assert (seen.decode_tok_s, seen.running, seen.waiting) == (tok_s, running, waiting)
    assert seen.context == approx(context, rel=0.001) and not seen.estimated
    assert seen.context_estimated == ("recent requests" in batch_text(seen)) == (tok_s == 400)


@pytest.mark.parametrize(
    ("case", "passes", "streams", "context", "positions"),
    [
        ("vllm-plain", 40, 8, 1600, 1),
        ("vllm-dp", 4 * 40, 8, 1600, 1),
        ("vllm-speculation", 50, 2, 800, 6),
        ("sglang-speculation", 50, 2, 800, 6),
    ],
)
def test_bytes_go_by_passes_and_flops_by_positions(case, passes, streams, context, positions):
    used = passes * (WEIGHT_BYTES + streams * context * KV_BYTES)
    phase = phase_of(traffic_of(scrapes(case)), served_model(used / 0.7))
    assert phase.verdict.ceiling_fraction == approx(0.7, rel=0.001)
    assert phase.flops_s == approx(passes * streams * positions * 2 * PARAMETERS)


@pytest.mark.parametrize(
    ("case", "itl_s"),
    [("sglang-priority", 0.025), ("vllm-speculation", 0.02 / 3), ("sglang-speculation", 0.02 / 3)],
)
def test_latency_is_per_token(case, itl_s):
    assert traffic_of(scrapes(case)).itl_s == approx(itl_s)


def test_sglangs_gauge_stands_in_for_its_count_of_passes():
    assert traffic_of(without("verify_calls", scrapes("sglang-speculation"))).tokens_per_pass == 3


def test_every_rank_of_a_group_may_report():
    def with_second_rank(page):
        copies = (re.sub(r'tp_rank="(\d)"', r'tp_rank="1\1"', line) for line in page.splitlines(True))
        return page + "".join(line for line in copies if "tp_rank" in line)

    seen = traffic_of(map(with_second_rank, scrapes("sglang-dp-attention")))
    assert (seen.decode_tok_s, seen.running, seen.copies) == (1120, 32, 8)


@pytest.mark.parametrize(("case", "groups", "passes"), [("vllm-dp", 4, 40), ("sglang-dp-attention", 8, 35)])
def test_groups_share_the_experts_and_each_reads_the_rest(case, groups, passes):
    work = phase_of(traffic_of(scrapes(case)), served_model(1e12, routed_bytes=10**10)).demand.work
    assert work.weight_bytes == approx(passes * (groups * WEIGHT_BYTES + 1e10 * (1 - 0.875**32)))


@pytest.mark.parametrize("case", ["vllm-hybrid", "vllm-shared-prefix"])
def test_no_context_is_better_than_a_wrong_one(case):
    assert traffic_of(without("request_prompt", scrapes(case))).context is None


def test_the_shape_reveals_a_hybrid_to_an_older_vllm():
    pages = [re.sub(r'kv_cache_size_tokens="\d+",', "", page) for page in scrapes("vllm-hybrid")]
    assert traffic_of(pages, is_hybrid=True).context == 640


@pytest.mark.parametrize("has_metrics", [True, False])
def test_llama_servers_passes_come_from_its_metrics_or_there_is_no_verdict(has_metrics):
    meter = Meter()
    for t in (0, 1):
        slots = {name: Slot(name, True, 5 + 40 * t, None, None) for name in "ab"}
        seen = meter.read(t, Counters({"passes": 10 * t} if has_metrics else {}, slots, speculating=True))
    phase = phase_of(seen, served_model(10 * WEIGHT_BYTES / 0.7))
    assert seen.decode_tok_s == 80
    assert (phase and phase.verdict.ceiling_fraction) == (approx(0.7) if has_metrics else None)


def test_prompts_in_flight_count_before_ended_ones():
    first_tokens = "vllm:time_to_first_token_seconds_count {}\n"
    before, after = scrapes("vllm-shared-prefix")
    # One prompt of 7,992 tokens began, while two of half that length ended.
    assert traffic_of([before + first_tokens.format(7), after + first_tokens.format(8)]).context == 7992 + 100
