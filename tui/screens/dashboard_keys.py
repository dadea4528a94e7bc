"""The main screen's keys."""

from textual.binding import Binding, BindingType

KEYS: list[BindingType] = [
    Binding("escape", "stop", "stop", tooltip="Stop the answer or the load; when idle, leave the prompt box"),
    Binding(
        "ctrl+r,r",
        "rerun",
        "rerun",
        key_display="^r",
        tooltip="Run the last prompt again, with nothing cached, and show both runs",
    ),
    Binding(
        "ctrl+t,t",
        "settings",
        "settings",
        key_display="^t",
        tooltip="Change sampling, length, context, cache, threads or drafting",
    ),
    Binding("ctrl+d,d", "side_by_side", show=False, tooltip="Show the last two runs side by side"),
    Binding("ctrl+y,y", "copy", show=False, tooltip="Copy the answer or its figures, or save them in a file"),
    Binding("ctrl+n,n", "clear", "new", show=False, tooltip="Start a fresh conversation"),
    Binding(
        "ctrl+o,o",
        "pick",
        "model",
        key_display="^o",
        tooltip="Check a model and load it; the conversation stays, for a rerun",
    ),
    Binding(
        "ctrl+g,m",
        "monitor",
        "monitor",
        key_display="^g",
        tooltip="Switch between the model and the monitor of every GPU and process",
    ),
    Binding("ctrl+up,left_square_bracket", "chart(-1)", show=False, tooltip="Chart the GPU before"),
    Binding("ctrl+down,right_square_bracket", "chart(1)", show=False, tooltip="Chart the next GPU"),
    Binding("f2", "race", "race", tooltip="Race quantizations; the model is unloaded meanwhile"),
    Binding("f3", "bench", "bench", tooltip="Sweep lengths, depth and batch size, in a fresh worker"),
    Binding("f4", "fit", "fit", tooltip="Predict what fits on which card, and how fast it would run"),
    Binding(
        "f5,e", "explain", "explain", key_display="f5", tooltip="Show the arithmetic behind the verdicts"
    ),
    Binding("f6,p", "probe", "probe", show=False, tooltip="Test the decode verdict by experiment"),
    Binding("f7,l", "runs", "runs", show=False, tooltip="List the runs so far"),
    Binding(
        "f8,g",
        "devices",
        "GPUs",
        show=False,
        tooltip="Show every GPU in full: clocks, traffic, processes",
    ),
    Binding(
        "f9,v",
        "pictures",
        "pictures",
        show=False,
        tooltip="Show the roofline, the timeline and the memory",
    ),
    Binding("f10,b", "breakdown", "breakdown", show=False, tooltip="Show where a token's time goes"),
    Binding(
        "tab",
        "app.focus_next",
        "focus",
        show=False,
        tooltip="Switch between the prompt and the output, which scrolls",
    ),
    Binding("ctrl+f,f", "fleet", "fleet", show=False, tooltip="Show the GPUs of --dcgm and --prometheus"),
    Binding("ctrl+s,s", "save", "save", show=False, tooltip="Save what has happened so far, for `replay`"),
    Binding("f1,question_mark,h", "help", "help", key_display="f1", tooltip="Show this page"),
    Binding("q", "app.quit", "quit", show=False, tooltip="Quit"),
]
LIVE_ACTIONS = (
    "stop",
    "rerun",
    "settings",
    "side_by_side",
    "clear",
    "pick",
    "race",
    "bench",
    "fit",
    "save",
    "copy",
)
MODEL_ACTIONS = (
    "settings",
    "side_by_side",
    "copy",
    "stop",
    "rerun",
    "clear",
    "explain",
    "probe",
    "breakdown",
    "pictures",
    "chart(-1)",
    "chart(1)",
    "app.focus_next",
)
"""The monitor's help leaves these out."""
