"""The export, served at other sizes than were traced, matches Gatework's predictions."""

import json
from pathlib import Path

import numpy as np
import pytest

import gatework as gw
from gatework.serving import Served
from tests.cli.conftest import command  # noqa: F401
from tests.export.helpers import export_and_serve, serve_in_isolation

TASKS_DIRECTORY = Path(__file__).parents[1]


def test_a_language_model_is_served_and_streamed(command, tmp_path):  # noqa: F811
    run = TASKS_DIRECTORY / "language_modeling" / "saved_run"
    status, stdout, stderr = command("export", run, "--onnx", "models/lm.onnx")
    assert (status, stderr) == (0, "") and "models/lm.onnx.json" in stdout and "the complete model" in stdout
    model, path = gw.load(run), tmp_path / "models" / "lm.onnx"
    lines = ["red cats are always so very red", "초록 unseen", "", "blue", "red dogs " * 200]
    responses = Served(path)(lines)
    scores = [response["log_probability"] for response in responses]
    np.testing.assert_allclose(scores, model.predict(lines).prediction, rtol=1e-5)
    for line, response in zip(lines, responses, strict=True):
        generated = model.generate(line, length=20, temperature=0).split("\n")[0]
        assert response["continuation"] == generated.removeprefix(line).strip()

    chunks = serve_in_isolation(path, ["red cats", "", "are always so very red\n"], "--stream")
    assert sum(chunk["log_probability"] for chunk in chunks) == pytest.approx(scores[0], rel=1e-5)

    description = json.loads(path.with_name("lm.onnx.json").read_bytes())
    path.with_name("lm.onnx.json").write_text(json.dumps(description | {"fingerprint": "other"}))
    with pytest.raises(gw.DataError, match="from different exports"):
        Served(path)


def test_every_state_of_the_cell_is_exported(tmp_path):
    model = gw.LanguageModel(cell="slstm", unit="characters", hidden=4, layers=1, epochs=1)
    _, served = export_and_serve(model.fit(["a b c"] * 40), tmp_path)
    response, crlf_response = served(["c a", "c a\r\n"])
    assert crlf_response == response
    assert response["log_probability"] == pytest.approx(model.predict(["c a"]).prediction[0], rel=1e-5)
    assert response["continuation"] == model.generate("c a", length=20, temperature=0).split("\n")[0][3:]
