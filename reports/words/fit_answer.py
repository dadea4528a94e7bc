"""The sentence that opens a prediction, and answers what was asked."""

from gputop_llm.core.fit.choice import Choice
from gputop_llm.core.fit.prediction import Prediction
from gputop_llm.core.fit.serving_memory import SERVING_ENGINES
from gputop_llm.core.fit.shopping import Need
from gputop_llm.core.units import counted, gib
from gputop_llm.reports.words import fit as words
from gputop_llm.reports.words.fit import FitReport, best_decode, rate_text

# People read at about half of this.
_COMFORTABLE_TOK_S = 15
_CLOSE = 1.1


def compared_pairs(report: FitReport) -> list[tuple[Prediction, Prediction]]:
    """The two cards' rows for each format, if exactly two choices of cards were asked for."""
    half = len(report.rows) // 2
    if report.is_search or len(report.card_labels) != 2 or len(report.rows) % 2:
        return []
    return list(zip(report.rows[:half], report.rows[half:], strict=True))


def _speed(row: Choice) -> str:
    text = f"{rate_text(best_decode(row))} tok/s"
    if row.job.batch > 1:
        text += f" over {row.job.batch:,} streams, {rate_text(words.per_stream(row))} each"
    return text + (" (roofline only)" if row.serving and row.serving.basis != "fitted" else "")


def _where(report: FitReport, row: Choice) -> str:
    return f"{row.label} at {row.quant}" if len(report.quants) > 1 else row.label


def _offloaded(row: Choice) -> str:
    assert row.offload
    return f"with {words.placement_text(row.offload)} it runs at {_speed(row)}: pass {row.offload.flags}"


def _too_large(row: Choice) -> str:
    """A serving engine's buffers include all that it leaves unused, so they are no part of the size."""
    use, ways = row.footprint, words.misfit_text(row)
    if not row.serving:
        return f"it takes ~{gib(use.total)} GiB" + (f", and {ways}" if ways.startswith("needs") else "")
    room = max(0, row.count * row.card.usable_bytes - use.buffers)
    text = (
        f"its weights and cache take ~{gib(use.weights + use.kv)} GiB, and "
        f"{SERVING_ENGINES[row.job.engine]} leaves ~{gib(room)} for them"
    )
    text += ", since it gives each card as much as the smallest" if row.card.members else ""
    return text + (f". It {ways}" if ways.startswith("needs") else "")


def _busy(row: Choice) -> str:
    return f" But {words.free_text(row)}" if row.lacks_room_now else ""


def _one_row(report: FitReport, row: Choice) -> str:
    subject = f"{report.model} {row.quant}"
    if row.offload:
        return f"{subject} does not fit wholly on {row.label}, but {_offloaded(row)}.{_busy(row)}"
    if row.serving and not row.fits and row.serving.most_streams:
        streams = counted(row.serving.most_streams, "stream")
        return f"{row.label} holds {subject} with only ~{streams} of {row.job.context:,} tokens."
    if row.obstacle:
        return f"{subject} does not run on {row.label}. {row.obstacle}"
    if not row.fits:
        return f"{subject} does not fit on {row.label}: {_too_large(row)}."
    text = f"{subject} fits on {row.label}"
    text += f" and decodes at {_speed(row)}" if row.decode else ", whose speed is not known yet"
    if row.serving:
        text += (
            f", with room for ~{counted(row.serving.most_streams, 'stream')} of {row.job.context:,} tokens"
        )
    return f"{text}.{_busy(row)}"


def _fastest(report: FitReport, running: list[Choice]) -> str:
    """A clause on the fastest of several, which no assumed term may decide."""
    known = [row for row in running if row.decode and not row.decode.assumed]
    if not known:
        slowest, fastest = (rate_text(row.decode) for row in (running[-1], running[0]))
        basis = "roofline only" if running[0].serving else "on assumed terms"
        return f"it decodes at {slowest} to {fastest} tok/s; that is {basis}, so none is named the fastest"
    best = known[0]
    priced = f" for {words.price_text(best)}" if report.budget_usd is not None else ""
    lead = best.decode.tok_s if best.decode else 0
    is_contested = any(row.decode and row.decode.assumed and row.decode.high > lead for row in running)
    among = "the fastest that rests on no assumed term" if is_contested else "the fastest"
    rival = known[1] if len(known) > 1 else None
    is_close = rival and (rival.stream_tok_s or 0) * _CLOSE > (best.stream_tok_s or 0)
    close = f"; {_where(report, rival)} is about as fast" if rival and is_close else ""
    return f"{among} is {_where(report, best)}{priced}, at {_speed(best)}{close}"


def _two_cards(report: FitReport, first: Choice, second: Choice) -> str:
    if first.offload and second.offload:
        return (
            f"{report.model} {first.quant} fits wholly on neither. Partly from RAM, it runs at "
            f"{_speed(first)} on {first.label}, and {_speed(second)} on {second.label}."
        )
    if not (first.decode and second.decode):
        return f"{_one_row(report, first)} {_one_row(report, second)}"
    decode, prefill = (words.lead_text(first, second, phase) for phase in ("decode", "prefill"))
    leads = f"Decode is {decode}" + (f"; prefill is {prefill}" if prefill else "")
    if decode == prefill:
        leads = f"Decode, like prefill, is {decode}"
    return (
        f"{report.model} {first.quant} fits on both: {_speed(first)} on {first.label}, and "
        f"{_speed(second)} on {second.label}. {leads}."
    )


def _busy_on(report: FitReport, row: Choice) -> str:
    return f" On {_where(report, row)}, {words.free_text(row)}" if row.lacks_room_now else ""


def _surest(rows: list[Choice]) -> Choice:
    """The first offload that rests on no assumed term, or else the first row."""
    return next((row for row in rows if row.offload and not row.offload.decode.assumed), rows[0])


def _several(report: FitReport) -> str:
    rows = report.ranked
    fitting, running = sum(row.fits for row in rows), [row for row in rows if row.decode]
    if len(rows) == 2 and compared_pairs(report):
        return _two_cards(report, *rows)
    if not fitting:
        nearest = _one_row(report, _surest(rows))
        return f"{report.model} fits on none of these {len(rows):,} choices. {nearest}"
    how_many = "all" if fitting == len(rows) else f"{fitting:,} of these"
    opening = f"{report.model} fits on {how_many} {len(rows):,} choices"
    if len(running) < 2:
        return f"{opening}. {_one_row(report, rows[0])}"
    return f"{opening}, and {_fastest(report, running)}.{_busy_on(report, running[0])}"


def _within(report: FitReport) -> str:
    return "" if report.budget_usd is None else f" within ${report.budget_usd:,.0f}"


def _out_of_reach(report: FitReport) -> str | None:
    """Why the budget buys none of the cards at all, if so."""
    if report.budget_usd is None or not report.cards:
        return None
    priced = [(card.price_usd, card.name) for card in report.cards if card.price_usd is not None]
    if not priced:
        return "No price is known for what was asked about. Give one with --price NAME=USD."
    price, name = min(priced)
    return f"The cheapest card, {name}, costs ${price:,.0f}." if price > report.budget_usd else None


def _remedy(report: FitReport) -> str:
    if reason := _out_of_reach(report):
        return reason
    ways = ["a smaller --quant or --context"]
    if report.need and report.need.min_tok_s:
        ways.append("a lower --min-tok-s")
    if report.need and report.need.users > 1:
        ways.append("fewer --users")
    if report.budget_usd is not None:
        ways.append("a larger --budget")
    if report.job.engine.startswith("llamacpp"):
        ways.append("more --ram" if report.host else "--ram, to run it partly from RAM")
    return f"Try {', or '.join(ways)}."


def _for_budget(report: FitReport) -> str:
    running = [row for row in report.ranked if row.decode]
    if not report.rows:
        return f"Nothing{_within(report)} holds {report.model}. {_remedy(report)}"
    if not running:
        row = _surest(report.ranked)
        return (
            f"Nothing{_within(report)} holds all of {report.model}. On {_where(report, row)}, for "
            f"{words.price_text(row)}, {_offloaded(row)}."
        )
    if len(running) == 1:
        row = running[0]
        return (
            f"Only {_where(report, row)}, for {words.price_text(row)}, holds {report.model}"
            f"{_within(report)}. It decodes at {_speed(row)}."
        )
    return f"{len(running):,} choices{_within(report)} hold {report.model}, and {_fastest(report, running)}."


def _for_need(report: FitReport, need: Need) -> str:
    wanted = f"{report.model} to {counted(need.users, 'user')}"
    wanted += f" at {need.min_tok_s:g} tok/s or more" if need.min_tok_s else ""
    if not report.rows:
        return f"No set of these cards{_within(report)} serves {wanted}. {_remedy(report)}"
    row = report.ranked[0]
    is_priced = report.cost(row) is not None
    price = f"for {words.price_text(row)}" if is_priced else "with no price known"
    text = (
        f"The {'cheapest' if is_priced else 'smallest'} set that serves {wanted} is {_where(report, row)}, "
        f"{price}: {_offloaded(row) if row.offload else _speed(row)}."
    )
    safe = next((each for each in report.ranked if _surely_serves(each, need)), None)
    if safe is row:
        return text
    if safe is None or report.cost(safe) is None:
        return f"{text} The low end of its range misses that rate."
    return (
        f"{text} The low end of its range misses that rate; that of {_where(report, safe)}, for "
        f"{words.price_text(safe)}, meets it."
    )


def _surely_serves(row: Choice, need: Need) -> bool:
    rate = best_decode(row)
    return rate is not None and rate.low / need.users >= need.min_tok_s


def _for_cards(report: FitReport) -> str:
    running = [row for row in report.ranked if row.decode]
    cards = " or ".join(report.card_labels) if len(report.card_labels) < 3 else "these cards"
    if not report.rows:
        return f"None of the well-known models runs there{_within(report)} as asked. {_remedy(report)}"
    fitting = len({row.model for row in report.ranked if row.fits})
    offloaded = len({row.model for row in report.ranked}) - fitting
    text = f"{counted(fitting, 'well-known model')} fit{'s' * (fitting == 1)} on {cards}"
    text += f", and {offloaded} more run{'s' * (offloaded == 1)} partly from RAM." if offloaded else "."
    usable = [row for row in running if (row.stream_tok_s or 0) >= _COMFORTABLE_TOK_S] or running
    if not usable:
        return text
    largest = max(usable, key=lambda row: row.footprint.weights / (row.bits_per_weight or 16))
    at_pace = f" at {_COMFORTABLE_TOK_S} tok/s or more" if len(usable) < len(running) else ""
    return f"{text} The largest that fits{at_pace} is {report.label(largest)}, at {_speed(largest)}."


def _sentence(report: FitReport) -> str:
    if not report.model:
        return _for_cards(report)
    if report.need:
        return _for_need(report, report.need)
    if report.budget_usd is not None:
        return _for_budget(report)
    return _one_row(report, report.ranked[0]) if len(report.rows) == 1 else _several(report)


def answer(report: FitReport) -> str:
    """It may be read alone, so it carries the doubt about the model's counts."""
    return " ".join(filter(None, [_sentence(report), report.count_caveat]))
