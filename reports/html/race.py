"""The page of a race or a demo."""

from msgspec.structs import replace

from gputop_llm.core.folds.race import Lane, RaceSnapshot
from gputop_llm.core.quality import Choices, TokenDiff
from gputop_llm.core.recommendation import SLIGHT_KL, grade
from gputop_llm.core.units import MISSING, counted, decimal, percent
from gputop_llm.reports.html.blocks import (
    NO_TEXT,
    Block,
    Columns,
    Facts,
    Page,
    Passage,
    Piece,
    Section,
    Sentences,
    Table,
    Tile,
    passage,
    sentences,
)
from gputop_llm.reports.html.charts import Axis, Bar, Plot, Series, bars, plot, series_tone
from gputop_llm.reports.html.run import failure_without_text
from gputop_llm.reports.html.setup import model_setup
from gputop_llm.reports.words.demo import Programme, captions
from gputop_llm.reports.words.explain import explain
from gputop_llm.reports.words.pick import other_word_text, recommendation
from gputop_llm.reports.words.race import LEGEND, columns, conclusion, damage_notes, kl_text, rounding_mark
from gputop_llm.reports.words.speculation import speculation_line

# From this KL on: the tone, and its name in the legend. The steps are those of the screen.
_SCALE = ((0.5, "kl3", "0.5"), (0.1, "kl2", "0.1"), (0.02, "kl1", "0.02"))
_GRADE_TONES = {"none": "good", "negligible": "good", "slight": "good", "noticeable": "warn", "severe": "bad"}
_WORST_TOKENS = 5
_FIRST_DAMAGE_COLUMN = "damage"


def _lane_without_text(lane: Lane) -> Lane:
    return replace(
        lane,
        tokens=tuple((seconds, "") for seconds, _ in lane.tokens),
        diffs=tuple(replace(diff, reference=(), lane=()) for diff in lane.diffs),
        snapshot=replace(lane.snapshot, turns=(), failure=failure_without_text(lane.snapshot.failure)),
    )


def _label(lane: Lane) -> str:
    return lane.label + rounding_mark(lane)


def _cell(lane: Lane, name: str) -> str:
    return next(column.text(lane) for column in columns(errors=True) if column.name == name)


def _tile(lane: Lane, race: RaceSnapshot, pick: str | None) -> Tile:
    name = _label(lane) + ", the pick" * (lane.label == pick)
    note: str = "not scored" if lane.finished_run else lane.status
    tone = "unknown"
    if lane.finished_run and lane is race.lanes[0]:
        note = "the reference"
    elif lane.quality:
        damage = grade(lane.quality.kl_mean)
        note, tone = f"{'no' if damage == 'none' else damage} damage", _GRADE_TONES[damage]
    return Tile(name, _cell(lane, "decode"), "tok/s", note, tone)


def _pace(race: RaceSnapshot) -> Plot | None:
    series = [
        Series(
            _label(lane), [(seconds, n) for n, (seconds, _) in enumerate(lane.tokens, 1)], series_tone(index)
        )
        for index, lane in enumerate(race.lanes)
    ]
    return plot("The race", Axis("seconds since the request"), Axis("tokens"), series, "Each lane ran alone.")


def _charts(race: RaceSnapshot) -> list[Block | None]:
    speeds, sizes, damages = [], [], []
    for index, lane in enumerate(race.lanes):
        name, tone, run, quality = _label(lane), series_tone(index), lane.finished_run, lane.quality
        speeds.append(Bar(name, run.decode.tok_s if run else None, _cell(lane, "decode"), tone))
        sizes.append(Bar(name, lane.size_bytes, decimal(lane.size_bytes, "B"), tone))
        if quality is None:
            damages.append(Bar(name, None, MISSING))
        else:
            mean, error = quality.kl_mean, quality.kl_mean_se
            ends = (mean - error, mean + error) if error else (None, None)
            damages.append(
                Bar(name, mean, f"{kl_text(mean)}, {grade(mean)}", _GRADE_TONES[grade(mean)], *ends)
            )
    limit = SLIGHT_KL if race.max_kl is None else race.max_kl
    note = f"The dashed line is the most that a pick may have, {limit:g}. Whiskers are one standard error."
    damage = bars("Damage, as mean KL", damages, mark=limit, note=note)
    return [
        Columns([bars("Size", sizes), bars("Decode, tok/s", speeds), damage]),
        _pace(race),
    ]


def _tables(race: RaceSnapshot, pick: str | None) -> list[Block | None]:
    every = columns(errors=True)
    split = [column.name for column in every].index(_FIRST_DAMAGE_COLUMN)
    chosen = next((index for index, lane in enumerate(race.lanes) if lane.label == pick), None)
    blocks: list[Block | None] = []
    for title, part in (("Speed", every[:split]), ("Damage", every[split:])):
        rows = [[_label(lane), *(column.text(lane) for column in part)] for lane in race.lanes]
        blocks.append(Table([["lane", *(column.name for column in part)], *rows], title, chosen=chosen))
    legend = f"{LEGEND[0].upper()}{LEGEND[1:]}; ± is one standard error."
    return [*blocks, sentences(legend, *damage_notes(race), muted=True)]


def _visible(token: str) -> str:
    return '"' + token.replace("\n", "⏎").replace("\t", "⇥") + '"'


def _choices(choices: Choices, most: int) -> str:
    shown = (f"{_visible(token)} {percent(chance)}" for token, chance in choices[:most])
    return ", ".join(each.replace(" ", "\N{NO-BREAK SPACE}") for each in shown) or MISSING


def _piece(position: int, token: str, diff: TokenDiff, reference: Lane, lane: Lane) -> Piece:
    tones = [tone for least, tone, _ in _SCALE if diff.kl >= least][:1] + ["other"] * (not diff.same_top)
    hint = (
        f"Token {position + 1}, KL {diff.kl:.3f}\n{reference.label}: {_choices(diff.reference, 3)}\n"
        f"{lane.label}: {_choices(diff.lane, 3)}"
    )
    return Piece(token.replace("\n", "⏎\n") or "·" * (not diff.same_top), " ".join(tones), hint)


def _marked_answer(reference: Lane, lane: Lane) -> Passage:
    pairs = enumerate(zip(reference.tokens, lane.diffs, strict=False))
    legend = [
        Piece("KL from"),
        *(Piece(name, tone) for _, tone, name in reversed(_SCALE)),
        Piece("another top token", "other"),
    ]
    return Passage(
        [_piece(position, token, diff, reference, lane) for position, ((_, token), diff) in pairs],
        f"{reference.label}'s answer, as {lane.title} sees it",
        legend,
    )


def _worst_tokens(reference: Lane, lane: Lane) -> Table:
    worst = sorted(enumerate(lane.diffs, 1), key=lambda pair: -pair[1].kl)[:_WORST_TOKENS]
    rows = [
        [str(number), _choices(diff.reference, 2), _choices(diff.lane, 2), f"{diff.kl:.3f}"]
        for number, diff in worst
    ]
    return Table(
        [["token", reference.label, lane.label, "KL"], *rows], "Top choices where they differ most", 3
    )


def _damage_section(race: RaceSnapshot, lane: Lane, text: bool) -> Section:
    reference, numbered = race.lanes[0], list(enumerate(lane.diffs, 1))
    series = [
        Series("same top token", [(n, diff.kl) for n, diff in numbered if diff.same_top], "unknown", "stems"),
        Series(
            "another top token", [(n, diff.kl) for n, diff in numbered if not diff.same_top], "bad", "stems"
        ),
    ]
    # One scale for every lane, or slight damage would look like severe damage.
    highest = max(diff.kl for each in race.lanes for diff in each.diffs)
    chart = plot(
        "Divergence at each token",
        Axis(f"token of {reference.label}'s answer"),
        Axis("KL", top=highest),
        series,
        "Every lane is drawn to the same scale.",
    )
    blocks: list[Block | None] = [chart]
    if text:
        other_word = sentences(other_word_text(reference, lane))
        blocks = [other_word, _marked_answer(reference, lane), chart, _worst_tokens(reference, lane)]
    return Section(f"Damage token by token: {lane.title}", blocks)


def _answers(race: RaceSnapshot) -> list[Block | None]:
    answers: list[Block | None] = []
    for lane in race.lanes:
        departs = "" if lane.departs_at is None else f", which departs at token {lane.departs_at + 1}"
        answers.append(passage(lane.title + departs, "".join(token for _, token in lane.tokens)))
    return [passage("Prompt", race.prompt), Columns(answers)]


def _arithmetic(race: RaceSnapshot) -> list[Block | None]:
    """Each lane's decode; then the first lane's roofs, and how to read it all."""
    explained = [(lane, explain(lane.finished_run)) for lane in race.lanes if lane.finished_run]
    blocks: list[Block | None] = [
        Facts(parts[0][1], f"{lane.label}. {parts[0][0]}") for lane, parts in explained
    ]
    for lane, (_, _, roofs, reading) in explained[:1]:
        blocks += [Facts(roofs[1], f"Roofs, for {lane.label}"), Facts(reading[1], reading[0])]
    return blocks


def _setup(race: RaceSnapshot) -> list[Block | None]:
    """What all lanes share, once; and a table of what differs."""
    setups = [(lane, dict(model_setup(lane.run.model))) for lane in race.lanes if lane.run]
    names = list(dict.fromkeys(name for _, setup in setups for name in setup))
    differing = [name for name in names if len({setup.get(name) for _, setup in setups}) > 1]
    shared = [(name, setups[0][1][name]) for name in names if name not in differing]
    rows = [[lane.label, *(setup.get(name, MISSING) for name in differing)] for lane, setup in setups]
    return [
        Facts([*shared, ("answers", f"up to {counted(race.max_tokens, 'token')}")]),
        Table([["lane", *differing], *rows], left=len(differing) + 1) if differing else None,
    ]


def race_page(race: RaceSnapshot, text: bool = True, programme: Programme | None = None) -> Page:
    """With a `programme`, it is a demo's and has its captions."""
    if not text:
        race = replace(race, prompt="", lanes=tuple(map(_lane_without_text, race.lanes)))
    pick, models = recommendation(race), [lane.run.model for lane in race.lanes if lane.run]
    story = captions(race, programme) if programme else []
    drafts = [
        (lane.label, speculation_line(lane.run.speculation))
        for lane in race.lanes
        if lane.run and lane.run.speculation
    ]
    sections = [
        *(Section(caption.title, [Sentences(caption.sentences)]) for caption in story),
        Section("Result", [*_charts(race), sentences(*conclusion(race))]),
        Section("Figures", _tables(race, pick.label)),
        Section("Speculation", [Facts(drafts) if drafts else None]),
        *(_damage_section(race, lane, text) for lane in race.lanes[1:] if lane.diffs),
        Section("Prompt and answers", _answers(race) if text else [sentences(NO_TEXT, muted=True)]),
        Section("The arithmetic", _arithmetic(race)),
        Section("Set-up", _setup(race)),
    ]
    places = dict.fromkeys(f"{model.title} on {model.device_names}" for model in models)
    return Page(
        "Demo" if programme else "Race",
        ", ".join(dict.fromkeys(model.name for model in models)) or "No lane ran",
        "; ".join([", ".join(lane.label for lane in race.lanes), *places]),
        [f"Pick {pick.label}." if pick.label else "No pick.", pick.reason],
        [_tile(lane, race, pick.label) for lane in race.lanes],
        sections,
        [f"{lane.label} was stopped." for lane in race.lanes if lane.status == "stopped"],
    )
