import itertools

import numpy as np
import pytest
import torch

from gatework.tasks.tagging.crf import Crf
from gatework.tasks.tagging.scheme import TagScheme, find_spans


def test_loss_gradients_and_best_path_match_enumeration():
    generator, scheme = torch.Generator().manual_seed(0), TagScheme(["X"], "BIO")
    crf, boundary = Crf(scheme.state_count), scheme.state_count
    crf.allowed = torch.from_numpy(scheme.get_allowed_transitions(np.arange(boundary)))
    crf.transitions.data.normal_(generator=generator)
    gold = [scheme.encode(tags) for tags in (["B-X", "I-X", "I-X", "O"], ["B-X"], ["O", "B-X", "B-X"])]
    offsets = np.array([0, 4, 5, 8])
    emissions = (3 * torch.randn(8, boundary, generator=generator)).requires_grad_()
    transitions = crf.transitions.double().masked_fill(~crf.allowed, -torch.inf)

    def score_path(start, path):
        return (
            emissions[range(start, start + len(path)), path].sum()
            + transitions[[boundary, *path], [*path, boundary]].sum()
        )

    expected, best = 0, []
    for start, true_states in zip(offsets.tolist(), gold, strict=False):
        paths = [list(path) for path in itertools.product(range(boundary), repeat=len(true_states))]
        scores = torch.stack([score_path(start, path) for path in paths])
        expected = expected + scores.logsumexp(0) - score_path(start, true_states)
        best += paths[scores.argmax()]
    actual, inputs = crf(emissions, np.concatenate(gold), offsets), (emissions, crf.transitions)

    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = [torch.autograd.grad(0.7 * loss, inputs) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    assert crf.decode(emissions.detach(), offsets).tolist() == best


def test_a_long_sentence_with_large_scores_matches_float64_in_log_space():
    generator, scheme = torch.Generator().manual_seed(0), TagScheme(["A", "B", "C"], "BIO")
    crf, boundary = Crf(scheme.state_count), scheme.state_count
    crf.allowed = torch.from_numpy(scheme.get_allowed_transitions(np.arange(boundary)))
    crf.transitions.data.normal_(generator=generator)
    emissions = (6 * torch.randn(300, boundary, generator=generator)).requires_grad_()
    transitions = crf.transitions.double().masked_fill(~crf.allowed, -1e4)
    log_alpha = transitions[-1, :-1] + emissions[0]
    for row in emissions[1:]:
        log_alpha = (log_alpha[:, None] + transitions[:-1, :-1]).logsumexp(0) + row
    gold_score = emissions[:, 0].sum() + transitions[-1, 0] + 299 * transitions[0, 0] + transitions[0, -1]
    expected = (log_alpha + transitions[:-1, -1]).logsumexp(0) - gold_score
    actual = crf(emissions, np.zeros(300, int), np.array([0, 300]))

    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = [torch.autograd.grad(loss, (emissions, crf.transitions)) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_extreme_scores_give_a_finite_loss_and_valid_tags():
    scheme = TagScheme(["A", "B"], "BIO")
    crf = Crf(scheme.state_count)
    crf.allowed = torch.from_numpy(scheme.get_allowed_transitions(np.arange(scheme.state_count)))
    emissions = 1000 * torch.randn(2000, scheme.state_count, generator=torch.Generator().manual_seed(0))
    offsets = np.array([0, 1, 2000])
    loss = crf(emissions.requires_grad_(), np.zeros(2000, int), offsets)
    assert all(t.isfinite().all() for t in (loss, *torch.autograd.grad(loss, (emissions, crf.transitions))))
    tags = scheme.decode(crf.decode(emissions.detach(), offsets))
    assert all(tag[0] != "I" or previous[2:] == tag[2:] for previous, tag in itertools.pairwise(["O", *tags]))


@pytest.mark.parametrize(
    "tags, expected",
    [
        ("B-A I-A O B-A B-A", [(0, 2, "A"), (3, 4, "A"), (4, 5, "A")]),
        ("I-A I-B I-B B-B O I-A", [(0, 1, "A"), (1, 3, "B"), (3, 4, "B"), (5, 6, "A")]),
        ("S-A B-A E-A I-A E-B", [(0, 1, "A"), (1, 3, "A"), (3, 4, "A"), (4, 5, "B")]),
        ("B-A-1 I-A-1 B I", [(0, 2, "A-1"), (2, 4, "")]),
    ],
)
def test_spans_follow_conlleval(tags, expected):
    assert find_spans(tags.split()) == expected


@pytest.mark.parametrize(
    "notation, tags",
    [
        ("BIO", "B-A I-A I-A B-A O B-C"),
        ("BIO", "B_A I_A O"),
        ("BIO", "B I B O"),
        ("IOB1", "I-A I-A B-A I-C O I-A"),
        ("IOE2", "I-A I-A E-A E-A O E-C"),
        ("IOE2", "I E E O"),
        ("IOE1", "I-A E-A I-A I-C O I-A I-A O E-C I-C"),
        ("BIOE", "B-A I-A E-A B-A O"),
        ("", "E E I I"),
        ("IO", "I-A I-A O I-C"),
        ("BIOES", "B-A I-A E-A S-A O"),
        ("BILOU", "B-A I-A L-A U-A O"),
        ("BMES", "B M E S"),
        ("", "NOUN I-A VERB"),
        ("", "S E M O"),
    ],
)
def test_each_notation_round_trips(notation, tags):
    scheme = TagScheme.from_tags([tags.split()])
    assert scheme.notation == notation
    assert scheme.decode(np.array(scheme.encode(tags.split()))) == tags.split()


def test_outside_tag_may_have_any_name_but_must_be_unique(caplog):
    tags = ["0", "B-PER", "I-PER", "0"]
    scheme = TagScheme.from_tags([tags])
    assert scheme.notation == "BIO" and scheme.decode(np.array(scheme.encode(tags))) == tags
    assert not TagScheme.from_tags([tags, ["X"]]).notation and "'0', 'X' are outside" in caplog.text
