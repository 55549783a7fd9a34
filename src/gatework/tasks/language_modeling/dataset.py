"""Reads and validates the training corpus."""

import logging
from typing import NamedTuple

import torch

from gatework.data.text.corpus import Corpus, InitialText, TextSource, iter_blocks, read_corpus
from gatework.errors import DataError
from gatework.runs import SavedRun, compute_fingerprint
from gatework.tasks.base import FitInput
from gatework.tasks.common import warm_start
from gatework.tasks.language_modeling.config import LanguageModelConfig
from gatework.tasks.language_modeling.pipeline import LanguageModelPipeline

logger = logging.getLogger("gatework")

_MIN_TRAINING_TOKENS, _MIN_HELD_OUT_TOKENS = 100, 4


class LanguageModelDataset(NamedTuple):
    corpus: Corpus
    initial: LanguageModelPipeline | None


def read_fit_input(
    text: TextSource,
    valid: TextSource | None,
    encoding: str | None,
    config: LanguageModelConfig,
    run: SavedRun | None,
    device: torch.device,
) -> FitInput[LanguageModelDataset]:
    """`run` is that of `init_from`."""
    initial, initial_text, unit = (
        LanguageModelPipeline.from_run(run, device) if run else None,
        None,
        config.unit,
    )
    if initial:
        record, unit = initial.record, initial.vocabulary.unit
        architecture = initial.network.hyperparameters.get_architecture()
        warm_start.check_architecture(config, architecture | {"unit": unit}, layers=2, tied=True)
        initial_text = InitialText(
            initial.vocabulary, None if record.hashes is None else record.find_seen_rows
        )
    corpus = read_corpus(text, valid, unit, config.vocabulary, encoding, initial_text)
    training, held_out = corpus.training, corpus.held_out
    tokens, unit = corpus.vocabulary.tokens, corpus.vocabulary.unit
    logger.info("Read %s %s; the vocabulary size is %s.", f"{len(training):,}", unit, f"{len(tokens):,}")
    if len(training) < _MIN_TRAINING_TOKENS or len(held_out) < _MIN_HELD_OUT_TOKENS:
        raise DataError(
            f"There are {len(training)} training and {len(held_out)} held-out {unit}, line ends included. "
            f"A language model requires at least {_MIN_TRAINING_TOKENS} and {_MIN_HELD_OUT_TOKENS}."
        )
    if len(tokens) == 2:
        hint = ' If the text has no spaces, use `unit="characters"`.' if unit == "words" else ""
        raise DataError(f"None of the text's {unit} occurs twice, so the vocabulary is empty.{hint}")
    fingerprint = compute_fingerprint([ascii(tokens), *iter_blocks(training), "", *iter_blocks(held_out)])
    options = {"unit": unit, "encoding": encoding, "valid": None if valid is None else "given"}
    options["init_from"] = warm_start.compute_run_digest(run)
    return FitInput(LanguageModelDataset(corpus, initial), fingerprint, options, len(training))
