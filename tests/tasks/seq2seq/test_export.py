"""The exported encoder and decoder step generate the same texts as `predict`."""

import shutil

import numpy as np
import pytest
from PIL import Image

import gatework as gw
from gatework.serving import Served
from tests.export.helpers import export_and_serve, get_predictions, serve_in_isolation
from tests.released.test_released import FIXTURES, read_expected


def test_text_export_matches_predict(tmp_path):
    shutil.unpack_archive(FIXTURES / "format2" / "seq2seq.zip", tmp_path)
    model = gw.load(tmp_path / "run")
    export, served = export_and_serve(model, tmp_path)
    rng, tokens = np.random.default_rng(0), model.pipeline.source_tokenizer.tokens
    texts = ["", " 한  X", *("".join(rng.choice(tokens, rng.integers(1, 9))) for _ in range(40))]
    expected = model.predict(texts)
    assert len(set(expected)) > 2
    assert get_predictions(served(texts)) == expected
    assert get_predictions(serve_in_isolation(export.model, texts[:4])) == expected[:4]

    (decoder_path,) = export.other_files
    with pytest.raises(gw.SettingError, match=r"model\.decoder\.onnx already exists"):
        gw.export_onnx(model, tmp_path / "model")
    decoder_path.unlink()
    with pytest.raises(gw.DataError, match=r"Cannot load .*model\.decoder\.onnx"):
        Served(export.model)


def test_caption_export_with_a_pretrained_encoder_matches_the_release(tmp_path):
    shutil.unpack_archive(FIXTURES / "caption" / "encoder.zip", tmp_path / "run")
    shutil.unpack_archive(FIXTURES / "caption" / "new.zip", tmp_path / "new")
    export, served = export_and_serve(tmp_path / "run", tmp_path)
    assert export.packages == ["numpy", "onnxruntime", "pillow", "transformers"]
    paths = sorted(path for path in (tmp_path / "new").rglob("*") if path.is_file())
    expected = read_expected("caption")["encoder"]["new_predictions"]
    assert get_predictions(served(paths)) == expected
    with Image.open(paths[0]) as image:
        assert get_predictions(served([image])) == expected[:1]
    with pytest.raises(gw.DataError, match="cannot be read: it is not an image of a known format"):
        served([export.description])
