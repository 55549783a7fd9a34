"""A frozen text encoder from the Hugging Face Hub or a directory. A saved run contains its weights."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.context_vectors import ContextEncoder, EncodedTexts, join_words, locate_words
from gatework.runs import compute_fingerprint
from gatework.tasks.common import pretrained
from gatework.training import Progress, ProgressCallback, check_available_memory
from gatework.training.weights import add_key_prefix, strip_key_prefix

_MAX_WINDOW_TOKENS = 512


class SubwordVectors(torch.nn.Module):
    """The part of the encoding that runs the `transformers` model, which an export also contains."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, token_ids: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Map (B, T) `token_ids` to (B, T, size) vectors, and the (B, size) mean of the last layer."""
        mask = torch.arange(token_ids.shape[1], device=token_ids.device) < lengths[:, None]
        output = self.model(input_ids=token_ids, attention_mask=mask.long(), output_hidden_states=True)
        means = (output.last_hidden_state * mask[..., None]).sum(1) / lengths[:, None].clamp(1)
        # The last layer alone is specialized for the pretraining objective.
        layers = output.hidden_states[len(output.hidden_states) // 2 :]
        return torch.stack([functional.layer_norm(layer, layer.shape[-1:]) for layer in layers]).mean(
            0
        ), means


@dataclass(frozen=True, eq=False)
class PretrainedTextEncoder:
    """Attributes:
    revision: The Hub commit, or a digest of the weights for a directory.
    tokenizer: A `tokenizers.Tokenizer`, without padding or truncation.
    max_length: The tokens of one forward pass. A longer text is encoded in overlapping windows.
    """

    name: str
    revision: str
    model: Any
    tokenizer: Any
    max_length: int

    @classmethod
    def from_pretrained(cls, name: str, device: torch.device) -> Self:
        example = "sentence-transformers/all-MiniLM-L6-v2"
        with pretrained.translate_loading_errors(name, "a text encoder", example):
            with pretrained.import_transformers() as transformers:
                model = pretrained.load_model(transformers, name)
                if model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
                    raise ValueError(f"a {model.config.model_type} model is not a text encoder")
                path = os.path.expanduser(name)
                wrapper = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
                if len(wrapper) <= len(wrapper.all_special_ids):
                    raise ValueError("it has no tokenizer files")
                revision = _find_revision(transformers, path, model)
            tokenizer = wrapper.backend_tokenizer
            tokenizer.no_padding()
            tokenizer.no_truncation()
            # RoBERTa's positions start at 2.
            position_count = getattr(model.config, "max_position_embeddings", _MAX_WINDOW_TOKENS + 2) - 2
            max_length = min(wrapper.model_max_length, position_count, _MAX_WINDOW_TOKENS)
            encoder = cls(
                pretrained.strip_absolute_path(name), revision, model.to(device).eval(), tokenizer, max_length
            )
            encoder.encode_texts(["A test."])
        return encoder

    @property
    def size(self) -> int:
        return int(self.model.config.hidden_size)

    def encode_texts(
        self, texts: Sequence[str], progress_callback: ProgressCallback | None = None
    ) -> EncodedTexts:
        """Return one vector for each token of `tokenize_texts(texts)`."""
        return self._encode(*locate_words(texts), progress_callback)

    def encode_sentences(
        self, sentences: Sequence[Sequence[str]], progress_callback: ProgressCallback | None = None
    ) -> EncodedTexts:
        """Return one vector for each word of sentences that are already tokenized."""
        return self._encode(*join_words(sentences), progress_callback)

    def _encode(self, texts: list[str], spans: Ragged, callback: ProgressCallback | None) -> EncodedTexts:
        byte_count = 2 * self.size * len(spans.values)
        check_available_memory(byte_count, torch.device("cpu"), "the number of texts, or omit `encoder`")

        def report_progress(text_count: int, total: int) -> None:
            if callback:
                callback(Progress("encoding texts", text_count, total))

        encoder = ContextEncoder(self.tokenizer, self.max_length, self.size, self._run_model)
        return encoder.encode(texts, spans, report_progress)

    @torch.no_grad()
    def _run_model(self, token_ids: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
        inputs = (torch.from_numpy(array).to(self.model.device) for array in (token_ids, lengths))
        return [output.cpu().numpy() for output in SubwordVectors(self.model)(*inputs)]

    def state_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "revision": self.revision,
            "config": pretrained.get_model_config(self.model),
            "max_length": self.max_length,
        }

    def get_weights(self) -> dict[str, np.ndarray]:
        tokenizer = np.frombuffer(self.tokenizer.to_str().encode(), np.uint8)
        return {"tokenizer": tokenizer} | add_key_prefix("model", self.model.state_dict())

    @classmethod
    def from_state_dict(
        cls, state: Mapping[str, Any], arrays: Mapping[str, np.ndarray], device: torch.device
    ) -> Self:
        with pretrained.import_transformers() as transformers:
            from tokenizers import Tokenizer

            model = pretrained.restore_model(transformers, state["config"], strip_key_prefix("model", arrays))
        tokenizer = Tokenizer.from_str(arrays["tokenizer"].tobytes().decode())
        return cls(state["name"], state["revision"], model.to(device).eval(), tokenizer, state["max_length"])


def _find_revision(transformers: Any, name_or_directory: str, model: Any) -> str:
    if os.path.isdir(name_or_directory):
        return compute_fingerprint(add_key_prefix("", model.state_dict()).values())
    # The Hub cache keeps each file under snapshots/COMMIT/.
    return Path(transformers.utils.cached_file(name_or_directory, "config.json")).parent.name
