"""A byte-level BPE tokenizer.json as GGUF metadata.

llama.cpp does not read a pre-tokenizer; it has a list of named ones. The wrong name gives other tokens
and no error, so only those compared with transformers in the tests are accepted.
"""

from typing import Any

from gguf import TokenType

from gputop_llm.models.formats.folder import ModelFolder

LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_PRE_TOKENIZERS: dict[str, list[dict[str, Any]]] = {
    "smollm": [
        {"type": "Digits", "individual_digits": True},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
    ],
    "llama-bpe": [
        {"type": "Split", "pattern": {"Regex": LLAMA3_SPLIT}, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
    ],
}


def _pre_tokenizer_name(tokenizer: dict[str, Any]) -> str:
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    steps = [{key: value for key, value in step.items() if key != "trim_offsets"} for step in steps]
    if tokenizer["model"].get("type") == "BPE" and not tokenizer.get("normalizer"):
        for name, known in _PRE_TOKENIZERS.items():
            if steps == known:
                return name
    raise ValueError("only those of SmolLM and Llama 3 are converted")


def _adds_bos(tokenizer: dict[str, Any]) -> bool:
    after = tokenizer.get("post_processor") or {}
    return any("SpecialToken" in (step.get("single") or [{}])[0] for step in after.get("processors", [after]))


class Vocabulary:
    def __init__(self, folder: ModelFolder) -> None:
        tokenizer = folder.read_json("tokenizer.json")
        if not tokenizer:
            raise ValueError("there is no tokenizer.json")
        self._folder = folder
        self._pre = _pre_tokenizer_name(tokenizer)
        self._adds_bos = _adds_bos(tokenizer)
        self._merges = [
            pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]
        ]
        self._tokens = {
            index: (text, TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()
        }
        for added in tokenizer.get("added_tokens", []):
            kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
            self._tokens[added["id"]] = (added["content"], kind)

    def describe(self, writer: Any) -> None:
        folder = self._folder
        size = folder.config["vocab_size"]
        tokens = [self._tokens.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self._pre)
        writer.add_token_list([text for text, _ in tokens])
        writer.add_token_types([kind for _, kind in tokens])
        writer.add_token_merges(self._merges)
        writer.add_add_bos_token(self._adds_bos)

        ids = {text: index for index, (text, _) in enumerate(tokens)}
        bos = ids.get(folder.special_token("bos_token"), folder.config.get("bos_token_id"))
        if type(bos) is int:
            writer.add_bos_token_id(bos)
        stops = [ids.get(folder.special_token("eos_token")), *folder.stop_ids]
        slots = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token in zip(slots, dict.fromkeys(stop for stop in stops if stop is not None), strict=False):
            add(token)
        if template := folder.chat_template:
            writer.add_chat_template(template)
