from collections import Counter
from itertools import product

import pytest
import torch
from support import BOS, EOS, LAYOUTS, PAD, UNK, make_batch, random_model, random_sentences

from seqloom.batch import Packed
from seqloom.config import SearchConfig
from seqloom.data.tokenizers.subword import SPECIAL_IDS
from seqloom.generation import search as searching
from seqloom.generation.beam import top_k
from seqloom.generation.state import DecoderState
from seqloom.model.kernels.linear import linear

each_layout = pytest.mark.parametrize("options", LAYOUTS.values(), ids=LAYOUTS)
pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def uncached_next(model, source, prefix):
    states = model.hidden_states(make_batch([source], [[*prefix, EOS]]))
    return model.logits(states)[-1].log_softmax(-1)


def search(model, sources, limits, beam, length_penalty=1.0):
    return [best for [best] in search_all([model], sources, limits, beam=beam, length_penalty=length_penalty)]


def search_all(models, sources, limits, draws=None, **options):
    source, limits = Packed.from_lists(sources), torch.tensor(limits)
    return searching.search(models, source, limits, SearchConfig(**options), SPECIAL_IDS, draws=draws)


@each_layout
def test_cached_decoding_equals_uncached_as_hypotheses_fork_and_sentences_come_and_go(options):
    model, sources = random_model(**options).eval(), random_sentences(9, seed=1)
    state = DecoderState.start([model], Packed.from_lists(sources[:3]))
    outputs, width, admitted = [[] for _ in range(3)], 1, 3
    for step in range(12):
        found = state.step(torch.tensor([[BOS, *ids][-1] for ids in outputs]), torch.arange(len(outputs)))
        numbers = state.sentences.tolist()
        expected = [uncached_next(model, sources[numbers[row // width]], ids) for row, ids in enumerate(outputs)]
        torch.testing.assert_close(found, torch.stack(expected), rtol=0, atol=1e-4)

        parents = torch.arange(len(numbers))[:, None] * width + torch.randint(width, (len(numbers), 3))
        state.reorder(parents.flatten())
        kept = state.drop(state.positions >= 3 + state.sentences % 3)
        outputs, width = [[*outputs[row], int(torch.randint(4, 50, ()))] for row in parents[kept].flatten()], 3
        if step in (1, 4, 7):
            state.admit(Packed.from_lists(sources[admitted : admitted + 2]), width)
            outputs, admitted = outputs + [[] for _ in range(2 * width)], admitted + 2
        assert state.positions.tolist() == [len(ids) for ids in outputs[::width]]
    assert state.sentences.tolist() == [8]


def test_a_logits_processor_knows_each_rows_sentence_and_position():
    def spell(log_probs, rows):
        log_probs[torch.arange(len(log_probs)), 10 * (rows.sentences + 1) + rows.positions] += 100

    source, limits = Packed.from_lists(random_sentences(3, seed=1)), torch.tensor([2, 5, 4])
    options = SearchConfig(beam=1)
    found = searching.search([random_model().eval()], source, limits, options, SPECIAL_IDS, processors=[spell])
    assert [best.ids for [best] in found] == [[10], [20, 21, 22, 23], [30, 31, 32]]


@pytest.mark.parametrize("length_penalty", [0.0, 0.6, 1.0, 2.0])
def test_a_wide_beam_equals_exhaustive_search(length_penalty):
    words, limits, greedy_misses = (4, 5, 6), [5, 3, 4, 5], 0
    for seed in range(3):
        model, sources = random_model(vocab=7, seed=seed).eval(), random_sentences(4, seed, vocab=7)
        found, greedy = (search(model, sources, limits, beam, length_penalty) for beam in (400, 1))
        for source, limit, hypothesis, first in zip(sources, limits, found, greedy, strict=True):
            scores = {
                ids: -float(model(make_batch([source], [[*ids, EOS]])).total) / (length + 1) ** length_penalty
                for length in range(1, limit)
                for ids in product(words, repeat=length)
            }
            assert tuple(hypothesis.ids) == max(scores, key=scores.get)
            assert hypothesis.score == pytest.approx(max(scores.values()), abs=1e-4)
            greedy_misses += first.ids != hypothesis.ids
    assert greedy_misses, "the toy is too easy to tell beam search from greedy search"


def test_a_beam_of_one_is_greedy():
    model, sources = random_model(vocab=9, tie_embeddings=False).eval(), random_sentences(12, seed=1, vocab=9)
    for source, hypothesis in zip(sources, search(model, sources, [10] * 12, beam=1), strict=True):
        ids = []
        while len(ids) < 9:
            log_probs = uncached_next(model, source, ids)
            log_probs[[PAD, BOS, UNK] if ids else [PAD, BOS, UNK, EOS]] = -torch.inf
            if log_probs.argmax() == EOS:
                break
            ids.append(int(log_probs.argmax()))
        assert hypothesis.ids == ids


@each_layout
@pytest.mark.parametrize("beam", [1, 4])
def test_a_sentence_gets_the_same_result_alone_as_in_a_batch(options, beam):
    model, sources = random_model(vocab=12, **options).eval(), random_sentences(16, seed=5, vocab=12)
    limits = [len(source) + 3 for source in sources]
    alone = [search(model, [source], [limit], beam)[0].ids for source, limit in zip(sources, limits, strict=True)]
    assert [hypothesis.ids for hypothesis in search(model, sources, limits, beam)] == alone


def test_n_best_of_an_ensemble_equals_exhaustive_search():
    models, source = [random_model(vocab=7, seed=seed).eval() for seed in (0, 1)], [4, 6, EOS]

    def score(ids):
        each = [model(make_batch([source], [[*ids, EOS]])).log_probs.exp() for model in models]
        return float(torch.stack(each).mean(0).log().mean())

    ranked = sorted((ids for length in (1, 2, 3) for ids in product((4, 5, 6), repeat=length)), key=score, reverse=True)
    [found] = search_all(models, [source], [4], beam=100, n_best=7)
    assert [tuple(each.ids) for each in found] == ranked[:7]
    assert [each.score for each in found] == pytest.approx([score(ids) for ids in ranked[:7]], abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"temperature": 2.0}, {"top_k": 2}, {"top_p": 0.7}], ids=str)
def test_samples_come_as_often_as_they_are_likely(options):
    model, source, count = random_model(vocab=9, tie_embeddings=False).eval(), [4, 6, EOS], 2000
    chances = (uncached_next(model, source, [])[4:] / options.get("temperature", 1)).softmax(-1)
    ordered = chances.sort(descending=True).values
    kept = options.get("top_k") or int((ordered.cumsum(0) < options.get("top_p", 2)).sum()) + 1
    chances[chances < ordered[:kept][-1]] = 0
    [found] = search_all([model], [source], [3], torch.rand(1, 3, count), sample=True, n_best=count, **options)
    firsts = Counter(each.ids[0] for each in found)
    assert [firsts[token] / count for token in range(4, 9)] == pytest.approx(
        (chances / chances.sum()).tolist(), abs=0.04
    )
    for each in found[::500]:
        assert each.score == pytest.approx(
            float(model(make_batch([source], [[*each.ids, EOS]])).log_probs.mean()), abs=1e-5
        )


@pytest.mark.parametrize("vocab", [50, 1024, 3001])
def test_the_quick_top_k_equals_torchs(vocab):
    values = torch.randn(7, 3, vocab)
    values[0, 0, -1], values[1, 0, :5] = 9, torch.arange(5.0) + 9
    torch.testing.assert_close(top_k(values, 5), tuple(values.topk(5)), rtol=0, atol=0)


def test_the_matmul_for_inference_equals_torchs():
    x, weight, bias = torch.randn(99, 40), torch.randn(70, 40), torch.randn(70)
    with torch.inference_mode():
        torch.testing.assert_close(linear(x, weight, bias), x @ weight.T + bias)
