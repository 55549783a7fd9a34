"""Decodes images to upright 8-bit RGB, and resizes them for a caption model. This module needs Pillow."""

import json
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

# Pillow supports more formats, but decodes some of them in a subprocess.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_WHITE, _DARK = (255, 255, 255), (64, 64, 64)
READ_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile)
IMAGE_ERRORS = (*READ_ERRORS, Image.DecompressionBombError)
# A processor scales the shorter side before it crops, so its memory grows with the aspect ratio.
MAX_ASPECT_RATIO = 200

ImageContent = Path | zipfile.Path | Image.Image


def convert_to_image(item: Any) -> Image.Image:
    """Return a Pillow image unchanged, and convert a uint8 array of grey, RGB or RGBA pixels."""
    is_pixel_array = isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.ndim > 1
    if is_pixel_array and item.shape[2:] in ((), (3,), (4,)):
        return Image.fromarray(item)
    if not isinstance(item, Image.Image):
        raise ValueError("it is not a path, a Pillow image, or a (height, width, 3) uint8 array")
    return item


def read_letterboxed(content: ImageContent, size: int) -> np.ndarray:
    """Return (size, size, 3) uint8 pixels."""
    return _letterbox(_decode_image(content, 2 * size), size)


def read_processed(content: ImageContent, processor: Any, letterbox_size: int | None) -> np.ndarray:
    """Return a pretrained model's (3, height, width) input. With `letterbox_size`, pad the image first."""
    if letterbox_size:
        content = Image.fromarray(read_letterboxed(content, letterbox_size))
    image = _decode_image(content, None)
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        size = f"{image.width} × {image.height} pixels"
        raise ValueError(f"it has {size}, and `encoder` takes aspect ratios of up to {MAX_ASPECT_RATIO}")
    return np.asarray(processor(_remove_transparency(image))["pixel_values"][0])


def describe_image_error(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it is not an image of a known format"
    return getattr(error, "strerror", None) or str(error)


def load_image_processor(transformers: Any, name_or_directory: str) -> Any:
    # The default backend is torchvision where that is installed, and it resizes slightly differently.
    return transformers.AutoImageProcessor.from_pretrained(
        name_or_directory, backend="pil", trust_remote_code=False
    )


def restore_image_processor(transformers: Any, config: Mapping[str, Any]) -> Any:
    # AutoImageProcessor resolves the processor's class only from a file.
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "preprocessor_config.json").write_text(json.dumps(config), encoding="utf-8")
        return load_image_processor(transformers, directory)


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Composite an RGB or RGBA image over its background colour, and return it as RGB."""
    if image.mode == "RGB":
        return image
    composite = Image.new("RGB", image.size, _choose_background(image))
    composite.paste(image, mask=image)
    return composite


def _decode_image(content: ImageContent, draft_size: int | None) -> Image.Image:
    """A JPEG may be decoded at a reduced size, down to `draft_size` pixels per side."""
    with ExitStack() as stack:
        if not isinstance(image := content, Image.Image):
            image = Image.open(stack.enter_context(image.open("rb")), formats=IMAGE_FORMATS)
            if draft_size:
                image.draft(None, (draft_size, draft_size))
        image = _convert_to_8_bit(ImageOps.exif_transpose(image))
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def _letterbox(image: Image.Image, size: int) -> np.ndarray:
    scale = size / max(image.size)
    width, height = (max(round(length * scale), 1) for length in image.size)
    image = image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3).convert("RGBA")
    canvas = Image.new("RGB", (size, size), _choose_background(image))
    canvas.paste(image, ((size - width) // 2, (size - height) // 2), image)
    return np.asarray(canvas)


def _choose_background(rgba_image: Image.Image) -> tuple[int, int, int]:
    pixels = np.asarray(rgba_image)
    is_opaque = pixels[..., 3] >= 128
    # A white drawing on a transparent background would be invisible on white.
    is_white_drawing = is_opaque.any() and not is_opaque.all() and pixels[is_opaque, :3].min() > 240
    return _DARK if is_white_drawing else _WHITE


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit and floating-point greys at 255."""
    if image.mode[0] not in "IF":
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    max_value = 1 if image.mode == "F" else 65535
    return Image.fromarray((values.clip(0) * (255 / max(max_value, values.max()))).round().astype(np.uint8))
