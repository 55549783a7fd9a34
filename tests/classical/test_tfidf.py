import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from gatework.classical import tfidf as gatework_tfidf
from gatework.preprocessing.text.tokenization import tokenize_texts


def test_similarities_are_those_of_scikit_learns_vectorizer():
    texts = ["good good film", "bad film", "", "not good at all", "bad bad acting"] * 2
    new_texts = ["a good film", "filmic unknown"]

    def extract_words_and_bigrams(text):
        return [*text.split(), *map(" ".join, zip(["^", *text.split()], text.split(), strict=False))]

    def extract_ngrams(text):
        words = [f" {word} " for word in text.split()]
        return [
            word[start : start + n] for word in words for n in (2, 3) for start in range(len(word) - n + 1)
        ]

    oracles = [
        TfidfVectorizer(analyzer=extract, sublinear_tf=True).fit(texts)
        for extract in (extract_words_and_bigrams, extract_ngrams)
    ]
    expected = sum(oracle.transform(new_texts) @ oracle.transform(texts).T for oracle in oracles)
    tfidf, matrix = gatework_tfidf.TfidfVectorizer.fit_transform(tokenize_texts(texts), (2, 3), None)
    np.testing.assert_allclose(
        (tfidf.transform(tokenize_texts(new_texts)) @ matrix.T).toarray(), expected.toarray(), atol=1e-6
    )
