"""Runs saved in formats 2 and 3 load and give the same outputs."""

import io
import shutil

import pandas as pd
import pytest

from tests.released.test_released import FIXTURES, load_and_reload


@pytest.mark.parametrize(
    "archive", sorted(FIXTURES.glob("format*/*.zip")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_saved_run_predicts_the_same_values(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    expected = pd.read_csv(tmp_path / "expected.csv")
    for model in load_and_reload(tmp_path / "run", tmp_path):
        predict = (
            model.predict_proba if archive.stem in ("texts", "multi_label", "encoder") else model.predict
        )
        result = predict(tmp_path / "data.txt")
        frame = result if isinstance(result, pd.DataFrame) else pd.Series(result).to_frame()
        actual = pd.read_csv(io.StringIO(frame.to_csv(index=False)))
        pd.testing.assert_frame_equal(actual[expected.columns], expected, rtol=1e-4, atol=1e-5)
