"""A model folder in the Hugging Face layout: its settings, weights and format. No code in it is run."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from gputop_llm.core.errors import BadInput
from gputop_llm.models.formats.safetensors_header import StoredTensor, read_safetensors

FLOAT_TYPES = ("F16", "BF16", "F32")
ROUND_TO_NEAREST = "round-to-nearest"
SETTINGS_FILES = (
    "config.json", "generation_config.json", "quantize_config.json", "model.safetensors.index.json",
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "chat_template.json", "preprocessor_config.json",
)  # fmt: skip
_MOST_BYTES, _MOST_TOKENIZER_BYTES = 64 * 2**20, 256 * 2**20
_OTHER_FORMATS = "Use an EXL2, 4-bit GPTQ, FP16 or GGUF version of the model."


def _bounded(path: Path, most: int) -> bytes:
    if path.stat().st_size > most:
        raise BadInput(f"{path} is larger than {most >> 20} MiB, the most that is read. Download it again.")
    return path.read_bytes()


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / "config.json").is_file():
            raise BadInput(
                f"{path} has no config.json and no .gguf file. Give the folder that holds the model."
            )
        self.config = self.read_json("config.json")

    def read_json(self, name: str) -> dict[str, Any]:
        """A settings file; empty if the folder lacks it."""
        path = self.path / name
        if not path.is_file():
            return {}
        limit = _MOST_TOKENIZER_BYTES if name == "tokenizer.json" else _MOST_BYTES
        try:
            content = json.loads(_bounded(path, limit))
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path} is not valid JSON ({error}). Repair it or download it again.") from error
        if not isinstance(content, dict):
            raise BadInput(f"{path} does not hold a JSON object. Repair it or download it again.")
        return content

    def section(self, name: str) -> dict[str, Any]:
        value = self.config.get(name)
        return value if isinstance(value, dict) else {}

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's settings, which a multimodal model keeps one level down."""
        return self.config | self.section("text_config")

    @property
    def architecture(self) -> str:
        names = self.config.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else "unnamed"

    @property
    def rope(self) -> dict[str, Any]:
        """RoPE settings in the layout of transformers 5, whichever version saved the folder."""
        config = self.text_config
        rope = {"rope_theta": config.get("rope_theta")}
        for key in ("rope_scaling", "rope_parameters"):
            if isinstance(config.get(key), dict):
                rope |= config[key]
        return rope | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}

    @cached_property
    def weight_files(self) -> list[Path]:
        listed = self.read_json("model.safetensors.index.json").get("weight_map")
        present = sorted(
            path for path in self.path.iterdir() if path.suffix == ".safetensors" and path.exists()
        )
        if not present:
            raise BadInput(f"{self.path} has no .safetensors file. {_OTHER_FORMATS}")
        wanted = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
        shards = [path for path in present if path.name in wanted]
        # Quantized folders often keep the index of the model they were made from: it names none of theirs.
        if shards and len(shards) < len(wanted):
            missing = next(name for name in wanted if self.path / name not in shards)
            raise BadInput(f"{self.path} lacks {missing}, one of {len(wanted)} shards. Download it again.")
        return shards or present

    @property
    def source_files(self) -> list[Path]:
        """The files that a conversion may read."""
        settings = (path for path in self.path.iterdir() if path.suffix in (".json", ".jinja"))
        return [*self.weight_files, *(path for path in settings if path.is_file())]

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        return read_safetensors(self.weight_files)

    @property
    def declared_format(self) -> str | None:
        """`EXL2` or `GPTQ` if the settings say so. Refuses a format that no engine runs."""
        settings = self.section("quantization_config") or self.read_json("quantize_config.json")
        method = str(settings.get("quant_method") or ("gptq" if "desc_act" in settings else "")).upper()
        if method == "GPTQ" and settings.get("bits", 4) != 4:
            raise BadInput(
                f"This is {settings['bits']}-bit GPTQ, which no engine here runs. {_OTHER_FORMATS}"
            )
        if method not in ("", "EXL2", "GPTQ"):
            raise BadInput(
                f"This model is quantized with {method}, which no engine here runs. {_OTHER_FORMATS}"
            )
        return method or None

    @cached_property
    def format(self) -> str:
        """`EXL2`, `GPTQ` or `F16`, from the tensors: EXL2 settings often say nothing."""
        declared = self.declared_format
        suffixes = {name.rpartition(".")[2] for name in self.tensors}
        if "trellis" in suffixes:
            raise BadInput(f"This is an EXL3 model, which needs ExLlamaV3. {_OTHER_FORMATS}")
        if "q_weight" in suffixes:
            return "EXL2"
        if "qweight" in suffixes:
            return declared or "GPTQ"
        for name, tensor in self.tensors.items():
            if name.endswith(".weight") and tensor.dtype not in FLOAT_TYPES:
                raise BadInput(
                    f"This model stores {tensor.dtype} weights, which no engine here runs. {_OTHER_FORMATS}"
                )
        return "F16"

    @property
    def rounding(self) -> str | None:
        """`round-to-nearest` if this program quantized it. Other EXL2 models are calibrated."""
        stated = self.section("quantization_config").get("rounding")
        return ROUND_TO_NEAREST if stated == ROUND_TO_NEAREST else None

    @property
    def stored_format(self) -> str:
        """Like `format`, but also for what only a server runs."""
        try:
            return self.format
        except BadInput:
            settings = self.section("quantization_config")
            usual = "MLX" if self.section("quantization") else "quantized"
            return str(settings.get("quant_algo") or settings.get("quant_method") or usual).upper()[:20]

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        return self.read_json("special_tokens_map.json") | self.read_json("tokenizer_config.json")

    def special_token(self, name: str) -> str:
        token = self.tokenizer_config.get(name)
        token = token.get("content") if isinstance(token, dict) else token
        return token if isinstance(token, str) else ""

    @property
    def stop_ids(self) -> list[int]:
        """Every end token that the settings give by number. Each file may name one or several."""
        stated = (
            settings.get("eos_token_id")
            for settings in (self.text_config, self.read_json("generation_config.json"))
        )
        ids = (token for value in stated for token in (value if isinstance(value, list) else [value]))
        return list(dict.fromkeys(token for token in ids if type(token) is int and token >= 0))

    @property
    def chat_template(self) -> str | None:
        file = self.path / "chat_template.jinja"
        if file.is_file():
            return _bounded(file, _MOST_BYTES).decode("utf-8-sig", "replace")
        template = self.tokenizer_config.get("chat_template")
        template = template or self.read_json("chat_template.json").get("chat_template")
        if isinstance(template, list):
            named = (item for item in template if isinstance(item, dict) and item.get("name") == "default")
            template = next(named, {}).get("template")
        return template if isinstance(template, str) else None
