"""Reads `--additional-config '{"sparsetile": {...}}'`. A bad value is refused here, before any request."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import torch

import sparsetile
from sparsetile.integrations._setting import selection_keywords
from sparsetile.ops.attention.call import PAGE_MULTIPLE
from sparsetile.ops.attention.selection.call import check_share
from sparsetile.runtime.scalars import check_count

_PREFILL_KEYS = ("method", "top_p", "top_k", "stride", "block_size", "min_tokens", "local_tokens")
_DECODING_KEYS = ("top_k", "share", "block_size", "local_tokens")


class Prefill(NamedTuple):
    selection: dict[str, Any]  # keywords of `select_blocks`
    block_size: int
    min_tokens: int
    local_tokens: int


@dataclass(frozen=True)
class Settings:
    sparse_prefill: Prefill | None = None
    sparse_decoding: dict[str, Any] | None = None  # keywords of `select_decoding_blocks`
    precision: str | None = None  # of the long chunks of prompts
    rotate_keys: bool = True  # in the layers that have an fp8 cache

    @classmethod
    def read(cls, additional_config: object) -> Self:
        """The other keys of vLLM's `additional_config` belong to other plug-ins."""
        given = additional_config.get("sparsetile", {}) if isinstance(additional_config, Mapping) else {}
        given = _keywords("sparsetile", given, [field.name for field in fields(cls)])
        prefill, decoding = (given.get(name, False) for name in ("sparse_prefill", "sparse_decoding"))
        if not isinstance(rotate_keys := given.get("rotate_keys", True), bool):
            raise TypeError(f"rotate_keys takes true or false; got {rotate_keys!r}")
        if (precision := given.get("precision")) not in (None, "int8"):
            raise ValueError(f'precision takes only "int8"; got {precision!r}')
        return cls(
            None if prefill is False else _read_prefill({} if prefill is True else prefill),
            None if decoding is False else _read_decoding({} if decoding is True else decoding),
            precision,
            rotate_keys,
        )

    @property
    def approximations(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None and name != "rotate_keys"]

    @property
    def exact(self) -> bool:
        return not self.approximations

    def __str__(self) -> str:
        return ", ".join(self.approximations) or "none"


def _keywords(name: str, given: object, known: Collection[str]) -> dict[str, Any]:
    """Those that are not null."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} takes a JSON object with any of {', '.join(known)}; got {given!r}")
    if unknown := [str(key) for key in given if key not in known]:
        raise ValueError(f"{name} has no setting {', '.join(unknown)}; its settings are {', '.join(known)}")
    return {key: value for key, value in given.items() if value is not None}


def _read_prefill(given: object) -> Prefill:
    options = _keywords("sparse_prefill", given, _PREFILL_KEYS)
    sizes = {"block_size": 128, "min_tokens": 1024, "local_tokens": 128}
    block_size, min_tokens, local_tokens = (check_count(key, options.pop(key, size)) for key, size in sizes.items())
    if "top_p" in options or "top_k" not in options:
        options["top_p"] = check_share("top_p", options.get("top_p", 0.98))
    return Prefill(selection_keywords(1, block_size=block_size, **options), block_size, min_tokens, local_tokens)


def _read_decoding(given: object) -> dict[str, Any]:
    options = _keywords("sparse_decoding", given, _DECODING_KEYS)
    keys = torch.zeros(1, PAGE_MULTIPLE, 1, 8, device="cpu")
    lengths = torch.ones(1, dtype=torch.int32, device="cpu")
    with sparsetile.use_backend("torch"):
        sparsetile.select_decoding_blocks(keys[:, :1], keys, sparsetile.summarize_keys(keys), lengths, **options)
    return options
