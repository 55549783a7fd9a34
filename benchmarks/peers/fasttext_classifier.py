"""fastText with its automatic tuning, on a tenth of the training rows, for `tuner_seconds`.

    python fasttext_classifier.py CASE.json

The texts are lower-cased and their punctuation is split off, as in fastText's tutorial. Prints the test
predictions as JSON.
"""

import json
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path

import fasttext


def normalize_text(text):
    return " ".join(re.findall(r"\w+|\S", text.lower()))


case = json.loads(Path(sys.argv[1]).read_text())
labels = sorted({label for _, label in case["training"]})
lines = [f"__label__{labels.index(label)} {normalize_text(text)}\n" for text, label in case["training"]]
random.Random(0).shuffle(lines)
with tempfile.TemporaryDirectory() as directory:
    training, validation = Path(directory, "training.txt"), Path(directory, "validation.txt")
    validation.write_text("".join(lines[: len(lines) // 10]))
    training.write_text("".join(lines[len(lines) // 10 :]))
    model = fasttext.train_supervised(
        str(training),
        autotuneValidationFile=str(validation),
        autotuneDuration=case["tuner_seconds"],
        # 12 is the command line's default. With 2, the final fit failed with NaN.
        thread=int(os.environ.get("OMP_NUM_THREADS", 12)),
        verbose=0,
    )
start_time = time.perf_counter()
names, _ = model.predict(list(map(normalize_text, case["test"])))
predictions = [labels[int(name.removeprefix("__label__"))] for (name,) in names]
print(json.dumps({"predictions": predictions, "prediction_seconds": time.perf_counter() - start_time}))
