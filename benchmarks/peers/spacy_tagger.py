"""spaCy's tagger, trained from scratch with the configuration of `spacy init config --pipeline tagger`.

    python spacy_tagger.py CASE.json

A tenth of the training sentences is the development set. Prints the test predictions as JSON.
"""

import contextlib
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import spacy
from spacy.cli.init_config import init_config
from spacy.cli.train import train
from spacy.tokens import Doc, DocBin

case = json.loads(Path(sys.argv[1]).read_text())
vocabulary = spacy.blank("xx").vocab
documents = [Doc(vocabulary, words, tags=tags) for words, tags in case["training"]]
random.Random(0).shuffle(documents)
development_count = len(documents) // 10
with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(sys.stderr):
    directory = Path(name)
    DocBin(docs=documents[:development_count]).to_disk(directory / "dev.spacy")
    DocBin(docs=documents[development_count:]).to_disk(directory / "train.spacy")
    config = init_config(lang="xx", pipeline=["tagger"])
    config["paths"].update({part: str(directory / f"{part}.spacy") for part in ("train", "dev")})
    # The data is tokenized already, and spaCy's tokenizer would misalign some of it.
    for corpus in config["corpora"].values():
        corpus["gold_preproc"] = True
    config.to_disk(directory / "config.cfg")
    train(directory / "config.cfg", directory)
    start_time = time.perf_counter()
    model = spacy.load(directory / "model-best")
    tagged = model.pipe(Doc(model.vocab, words) for words in case["test"])
    predictions = [[token.tag_ for token in document] for document in tagged]
print(json.dumps({"predictions": predictions, "prediction_seconds": time.perf_counter() - start_time}))
