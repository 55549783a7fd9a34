"""The serving command and its errors, on models that the first release exported."""

import io
import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest

import gatework as gw
from gatework.preprocessing.hash_table import HashVocabulary, factorize
from gatework.serving import Served
from gatework.serving.__main__ import main
from gatework.serving.named_columns import select_named_columns
from tests.export.helpers import serve_in_isolation
from tests.released.test_released import FIXTURES


@pytest.fixture
def directory(tmp_path):
    shutil.unpack_archive(FIXTURES / "exports.zip", tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["text", "sequences", "tagger", "lm"])
def test_released_exports_give_the_released_responses(name, directory):
    requests, expected = json.loads((directory / "expected.json").read_bytes())[name]
    path = directory / f"{name}.onnx"
    # Without Numba, only the tagger runs other code.
    responses = serve_in_isolation(path, requests) if name == "tagger" else Served(path)(requests)
    for response, released in zip(responses, expected, strict=True):
        if isinstance(released, dict):
            for key in released.keys() & {"probabilities", "log_probability"}:
                released[key] = pytest.approx(released[key], 1e-4)
        assert response == released


def test_the_command_answers_every_line_and_reports_bad_ones(directory, monkeypatch, capsys):
    lines = b'\xef\xbb\xbf"a film"\r\n\nnot json\n["a", "list"]\n"\xff"\nnull\n'
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
    assert main([str(directory / "text.onnx")]) == 2
    keys = [next(iter(json.loads(line))) for line in capsys.readouterr().out.splitlines()]
    assert keys == ["prediction", "error", "error", "error", "prediction"]
    with pytest.raises(SystemExit, match="2"):
        main([str(directory / "text.onnx"), "--stream"])
    assert "cannot stream" in capsys.readouterr().err


def test_invalid_requests_are_refused(directory):
    for name, requests, message in [
        ("text", "one text", "must be a list of requests"),
        ("text", pd.DataFrame({"text": ["a"]}), "must be a list of requests"),
        ("sequences", [[[1, 2, 3, 4, 5]]], "have 5 channels"),
        ("sequences", [[]], "at least one step"),
        ("tagger", [[["a", "O"]]], "a text or a list of words"),
        ("tagger", ["a text"], "export it again"),
        ("lm", [3], "takes texts"),
        ("lm", ["two\nlines"], "must be one line"),
    ]:
        with pytest.raises(gw.DataError, match=message):
            Served(directory / f"{name}.onnx")(requests)


def test_unusable_descriptions_are_refused(directory):
    path = directory / "lm.onnx.json"
    description = json.loads(path.read_bytes())
    for content, message in [
        (description | {"format_version": 99}, "has format 99"),
        (description | {"task": "forecast"}, "Export the run again"),
        (description | {"format_version": 2, "fingerprint": "other", "graphs": {}}, "different exports"),
        ([], "not a description"),
    ]:
        path.write_text(json.dumps(content))
        with pytest.raises(gw.DataError, match=message):
            Served(directory / "lm.onnx")
    with pytest.raises(gw.DataError, match="Cannot read the model's description"):
        Served(directory / "absent.onnx")


def test_named_features_are_put_in_training_order():
    for request in ({"b": 2, "a": 1, "id": "x"}, pd.Series({"b": 2, "a": 1}), pd.Series([1, 2]), [1, 2]):
        np.testing.assert_array_equal(select_named_columns(request, ["a", "b"], 2), [1, 2])


@pytest.mark.parametrize("size, multiplier", [(0, 1), (1, 1), (5000, 1), (5000, 2**50), (5000, 3**30)])
def test_hash_tables_match_pandas(size, multiplier):
    keys = np.random.default_rng(0).integers(3000, size=size, dtype=np.uint64) * np.uint64(multiplier)
    codes, distinct = factorize(keys)
    np.testing.assert_equal((codes, distinct), pd.factorize(keys))
    vocabulary = HashVocabulary.from_hex(HashVocabulary(distinct[1::2]).to_hex())
    np.testing.assert_array_equal(vocabulary.get_indices(keys), pd.Index(distinct[1::2]).get_indexer(keys))
