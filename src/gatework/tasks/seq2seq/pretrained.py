"""A frozen image encoder from the Hugging Face Hub or a directory. A saved run contains its weights."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from gatework.data.io.images import ImageReference, read_images_into
from gatework.preprocessing.images import (
    ImageContent,
    load_image_processor,
    read_processed,
    restore_image_processor,
)
from gatework.runs import compute_fingerprint, to_json
from gatework.tasks.common.pretrained import (
    drop_unsafe_keys,
    get_model_config,
    import_transformers,
    load_model,
    restore_model,
    strip_absolute_path,
    translate_loading_errors,
)
from gatework.training import Progress, ProgressCallback
from gatework.training.weights import add_key_prefix

_GRID_SIZE, _BATCH_SIZE = 3, 16


class RegionFeatures(torch.nn.Module):
    """The part of the encoding that runs the `transformers` model, which an export also contains."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, pixel_values: Tensor) -> tuple[Tensor]:
        """Return (B, 1 + _GRID_SIZE², features) within the range of float16."""
        states = self.model(pixel_values=pixel_values).last_hidden_state.cpu()
        if states.dim() == 4:
            grid, global_features = states, states.mean((2, 3))
        else:  # a transformer's patch tokens follow any class and register tokens
            grid_size = int(states.shape[1] ** 0.5)
            grid = states[:, -grid_size * grid_size :].mT.unflatten(2, (grid_size, grid_size))
            global_features = states[:, 0] if states.shape[1] > grid_size * grid_size else states.mean(1)
        regions = functional.adaptive_avg_pool2d(grid, _GRID_SIZE).flatten(2).mT
        float16_max = torch.finfo(torch.float16).max
        features = torch.cat([global_features[:, None], regions], 1)
        return (features.clamp(-float16_max, float16_max),)


@dataclass(frozen=True, eq=False)
class PretrainedEncoder:
    """Attributes:
    processor: The model's own image processor, which resizes, crops and normalises.
    letterbox_size: If set, images are padded to a square of this size before `processor` receives them.
        Runs saved in format 1 were trained on such inputs.
    """

    name: str
    model: Any
    processor: Any
    letterbox_size: int | None = None

    @classmethod
    def from_pretrained(cls, name: str, device: torch.device) -> Self:
        with translate_loading_errors(name, "an image model", "facebook/dinov2-small"):
            with import_transformers() as transformers:
                model = load_model(transformers, name)
                # Two-tower models such as CLIP also have a text encoder.
                model = getattr(model, "vision_model", model) if "text_config" in model.config else model
                if model.main_input_name != "pixel_values":
                    raise ValueError(f"a {model.config.model_type} model does not read images")
                processor = load_image_processor(transformers, os.path.expanduser(name))
            pretrained = cls(strip_absolute_path(name), model.to(device).eval(), processor)
            wide_image = Image.new("RGB", (96, 64))
            if pretrained._read_image(wide_image).shape != pretrained.get_input_shape():
                raise ValueError("its image processor does not resize images to one square size")
            pretrained.extract_features([ImageReference("blank", wide_image)])
        return pretrained

    def extract_features(
        self, references: Sequence[ImageReference], progress_callback: ProgressCallback | None = None
    ) -> np.ndarray:
        """Return (N, 1 + _GRID_SIZE², features): a global vector, and one vector per region."""
        chunks, input_shape = [], self.get_input_shape()
        for start in range(0, len(references), _BATCH_SIZE):
            batch = references[start : start + _BATCH_SIZE]
            pixel_values = np.empty((len(batch), *input_shape), np.float32)
            chunks.append(self._encode_batch(read_images_into(pixel_values, batch, self._read_image)))
            if progress_callback:
                progress_callback(Progress("encoding images", start + len(batch), len(references)))
        return np.concatenate(chunks)

    def compute_fingerprint(self) -> str:
        """Return a digest of the weights and the preprocessing, which together determine the features."""
        weights = add_key_prefix("", self.model.state_dict()).values()
        return compute_fingerprint([*weights, to_json(self._get_processor_config())])

    def _read_image(self, content: ImageContent) -> np.ndarray:
        return read_processed(content, self.processor, self.letterbox_size)

    def get_input_shape(self) -> tuple[int, ...]:
        return self._read_image(Image.new("RGB", (64, 64))).shape

    def _get_processor_config(self) -> dict[str, Any]:
        return drop_unsafe_keys(json.loads(self.processor.to_json_string()))

    @torch.no_grad()
    def _encode_batch(self, pixel_values: np.ndarray) -> np.ndarray:
        inputs = torch.from_numpy(pixel_values).to(self.model.device)
        return RegionFeatures(self.model)(inputs)[0].half().numpy()

    def state_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "config": get_model_config(self.model),
            "processor": self._get_processor_config(),
            "letterbox_size": self.letterbox_size,
        }

    @classmethod
    def from_state_dict(
        cls, state: Mapping[str, Any], arrays: Mapping[str, np.ndarray], device: torch.device
    ) -> Self:
        with import_transformers() as transformers:
            processor = restore_image_processor(transformers, drop_unsafe_keys(state["processor"]))
            model = restore_model(transformers, state["config"], arrays)
        return cls(state["name"], model.to(device).eval(), processor, state["letterbox_size"])
