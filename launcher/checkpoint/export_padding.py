"""The pad token of an exported reward model. transformers scores the last token of a row that is not the pad token.

Training scored each row's very last token, so no row may end with the pad token. That rules out EOS, the usual choice.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.checkpoint.export_files import read_json, set_special_token, write_json
from launcher.checkpoint.folders import Warn
from launcher.checkpoint.manifest import Metadata
from launcher.models import hub

_NEVER_IN_UTF8 = 0xFF
_EXCHANGE = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def save_padding(metadata: Metadata, tokenizer: Any, folder: Path, warn: Warn) -> list[str]:
    """Names one pad token in config.json and in the tokenizer's settings. Returns what there is to tell."""
    config = read_json(folder / hub.CONFIG)
    pad = _choose(metadata, tokenizer)
    inner = {"text_config": config["text_config"] | {"pad_token_id": pad}} if config.get("text_config") else {}
    write_json(folder / hub.CONFIG, config | inner | {"pad_token_id": pad})
    if pad is None:
        warn(
            "no token is known with which rows never end, so the export has no pad_token_id and scores one row at a "
            "time; for batches, set it to such a token"
        )
        return []
    return _name_in_tokenizer(pad, tokenizer, folder)


def save_adapter_padding(metadata: Metadata, tokenizer: Any, folder: Path, warn: Warn) -> list[str]:
    """Adapters have no config.json, so whoever loads them must give the base model the pad token."""
    pad = _choose(metadata, tokenizer)
    said = [] if pad is None else _name_in_tokenizer(pad, tokenizer, folder)
    if pad != _trained_config(metadata).get("pad_token_id"):
        keyword = f"pad_token_id={pad}"
        if metadata.hf_config.get("text_config"):
            keyword = f"text_config=dict({keyword})"
        warn(f"pass {keyword} to the base model's from_pretrained, or it will not score each row's last token")
    return said


def _choose(metadata: Metadata, tokenizer: Any) -> int | None:
    endings = _endings(metadata, tokenizer)
    trained = _trained_config(metadata)
    candidates = _candidates(tokenizer, trained.get("pad_token_id"))
    usable = (one for one in candidates if one is not None and one not in endings and 0 <= one < trained["vocab_size"])
    return next(usable, None)


def _trained_config(metadata: Metadata) -> dict[str, Any]:
    return metadata.hf_config.get("text_config") or metadata.hf_config


def _name_in_tokenizer(pad: int, tokenizer: Any, folder: Path) -> list[str]:
    if tokenizer is None:
        return [f"Pad rows with token {pad}: the model scores the last token that is not this one"]
    token = tokenizer.convert_ids_to_tokens(pad)
    if pad != tokenizer.pad_token_id:
        set_special_token(folder, "pad_token", token)
    return [f"The pad token is {token} ({pad}): the model scores the last token that is not this one"]


def _endings(metadata: Metadata, tokenizer: Any) -> set[int]:
    """The tokens with which a row is likely to end."""
    eos = _trained_config(metadata).get("eos_token_id")
    endings = {*(eos if isinstance(eos, list) else [eos]), *metadata.chat.get("stop_token_ids", ())}
    if tokenizer is not None:
        endings |= {tokenizer.eos_token_id, *tokenizer.encode("a")[-1:]}
        with suppress(Exception):  # There may be no template, and one may raise anything.
            text = tokenizer.apply_chat_template(_EXCHANGE, chat_template=metadata.chat.get("template"), tokenize=False)
            endings.add(tokenizer.encode(text, add_special_tokens=False)[-1])
    return endings


def _candidates(tokenizer: Any, configured: int | None) -> list[int | None]:
    """The least surprising first. BOS comes last, since a pad token's embedding is not trained any further."""
    if tokenizer is None:
        return [configured]
    special = {number: str(token) for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    spare = sorted(special.keys() - {tokenizer.unk_token_id, tokenizer.bos_token_id}, reverse=True)
    named_so = [number for number in spare if "pad" in special[number].lower()]
    byte = tokenizer.get_vocab().get(f"<0x{_NEVER_IN_UTF8:02X}>")
    own = [tokenizer.pad_token_id, configured if configured in special else None]
    return [*own, *named_so, *spare, byte, tokenizer.bos_token_id]
