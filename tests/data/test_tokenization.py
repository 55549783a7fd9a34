import bz2
import gzip
import lzma

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gatework.data.io import files
from gatework.data.splits import split_dataset
from gatework.data.text.word_vectors import read_word_vectors
from gatework.errors import DataError
from gatework.preprocessing.ragged import make_shuffled_batches, make_sorted_batches
from gatework.preprocessing.text.subwords import hash_ngrams, infer_ngram_range
from gatework.preprocessing.text.tokenization import hash_sequences, to_code_points, tokenize_texts


def tokenize_to_strings(texts):
    tokenized = tokenize_texts(texts)
    return [[tokenized.get_word(word) for word in tokenized.tokens[row]] for row in range(len(texts))]


@pytest.mark.parametrize(
    "text, words",
    [
        ("Don’t STOP... 'now'!?", "don't stop ... ' now ' ! ?"),
        ("영화 최고!! 10점", "영화 최고 !! 10점"),
        ("東京はｺｰﾋｰが", "東 京 は コーヒー が"),
        ("ok👍❤️x", "ok 👍 ❤ x"),
        ("नमस्ते दुनिया", "नमस्ते दुनिया"),
        ("Stra\u00adße\u200bnine\tcafe\u0301", "strasse nine café"),
        ("a" * 31, "a" * 30 + " a"),
    ],
)
def test_words_in_several_scripts(text, words):
    assert tokenize_to_strings(["", text, " "]) == [[], words.split(), []]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.text("ab' !\u0301\u200d東か", max_size=6), max_size=5))
def test_tokenization_is_independent_of_the_batch(texts):
    assert tokenize_to_strings(texts) == [tokenize_to_strings([text])[0] for text in texts]


def test_ngram_hashes_are_consistent_and_distinct():
    words, key_by_ngram = ["abab", "b", "ba", ""], {}
    actual = hash_ngrams(to_code_points(words), 1, 3)
    for index, word in enumerate(f"|{word}|" for word in words):
        ngrams = [
            word[start : start + n] for start in range(len(word)) for n in (1, 2, 3) if start + n <= len(word)
        ]
        for ngram, key in zip([ngram for ngram in ngrams if ngram != "|"], actual[index], strict=True):
            assert key_by_ngram.setdefault(ngram, key) == key
    assert len(set(key_by_ngram.values())) == len(key_by_ngram)


def test_a_larger_alphabet_gets_shorter_ngrams():
    assert infer_ngram_range(
        tokenize_texts(["the quick brown fox jumps over the lazy dog and then sleeps"])
    ) == (2, 5)
    assert infer_ngram_range(tokenize_texts([" ".join(chr(0xAC00 + index) for index in range(300))])) == (
        1,
        3,
    )


def test_batches_hold_every_row_once_with_little_padding():
    lengths = np.random.default_rng(0).integers(0, 200, 1000)
    for batches in (
        make_shuffled_batches(lengths, 32, np.random.default_rng(0)),
        make_sorted_batches(lengths, 2000),
    ):
        assert sorted(np.concatenate(batches)) == list(range(1000))
        assert sum(len(rows) * lengths[rows].max() for rows in batches) < 1.3 * lengths.sum()


@pytest.mark.parametrize("seed", range(3))
def test_splits_are_stratified_and_keep_duplicates_together(seed):
    keys = np.r_[np.arange(3000), np.arange(1000), np.zeros(1000, int), 5000]
    strata = np.where(keys == 5000, 2, keys % 10 == 1)
    split = split_dataset(keys, strata, seed)
    assert sorted(np.concatenate(split)) == list(range(len(keys)))
    assert sum(len(set(keys[rows])) for rows in split) == len(set(keys))
    assert {0, 5000} <= set(keys[split.training])
    for rows in split[1:]:
        np.testing.assert_allclose(np.bincount(strata[rows]), 0.1 * np.bincount(strata)[:2], atol=3)


def test_many_small_classes_are_all_trained_and_some_are_held_out():
    strata = np.arange(300) // 3
    split = split_dataset(np.arange(300), strata, 0)
    assert len(set(strata[split.training])) == 100 and len(split.validation) == len(split.test) == 45


@pytest.mark.parametrize(
    "text", ["Cat 1 0\ncat 9 9\ndog -1 0\nhot dog 5 5\n", "2 2\r\ncat\t1e0\t0 \r\n\r\ndog -1 0"]
)
def test_word_vectors(tmp_path, text):
    (tmp_path / "v.txt").write_bytes(text.encode())
    vectors = read_word_vectors(tmp_path / "v.txt", {"cat"})
    assert vectors.keys.tolist() == hash_sequences(to_code_points(["cat", "dog"])).tolist()
    np.testing.assert_allclose(vectors.values, [[2**0.5, 0], [-(2**0.5), 0]], atol=1e-3)


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_word_vectors_are_utf8_and_have_no_size_limit(tmp_path, monkeypatch, compress):
    monkeypatch.setattr(files, "MAX_BYTES", 8)
    (path := tmp_path / "vectors").write_bytes(compress("\ufeffcafé 1 0\n고양이 -1 0\n".encode()))
    assert (
        read_word_vectors(path, {"café"}).keys.tolist()
        == hash_sequences(to_code_points(["café", "고양이"])).tolist()
    )
    path.write_bytes(compress("café 1 0\n".encode("cp1252")))
    with pytest.raises(DataError, match="not UTF-8"):
        read_word_vectors(path, {"café"})
    path.write_bytes(compress(b"1" * (1 << 20)))
    with pytest.raises(DataError, match="has a line of over"):
        read_word_vectors(path, {"café"})


@pytest.mark.parametrize(
    "text, message",
    [("cat 1 2\ndog 1\n", "line 2"), ("cat 1 nan\n", "line 1"), ("chat 1 2\n", "None of the 1")],
)
def test_invalid_word_vectors_raise(tmp_path, text, message):
    (tmp_path / "v.txt").write_text(text)
    with pytest.raises(DataError, match=message):
        read_word_vectors(tmp_path / "v.txt", {"cat"})
