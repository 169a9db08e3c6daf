from pathlib import Path

import datasets
import numpy as np
import pytest
import small_models
import torch
from sentence_transformers import SentenceTransformer
from support import NOISY, write_photos

from cove_lightning import COVEEvaluator, GuaranteeWarning, evaluate, load_embeddings, load_encoder

pytestmark = pytest.mark.slow


@pytest.fixture
def model():
    small_models.save_sentences("model", prompts={"query": "where "})
    return SentenceTransformer("model", device="cpu")


@pytest.fixture
def data():
    random, words = np.random.default_rng(0), [word for word in small_models.WORDS if word.isalpha()]
    stems = [" ".join(random.choice(words, 5)) for _ in range(40)]
    rows = [
        {"text": f"{stem} {' '.join(random.choice(words, 2))}", "label": label, "is_query": not copy}
        for label, stem in enumerate(stems)
        for copy in range(3)
    ]
    return datasets.Dataset.from_list(rows)


@pytest.mark.parametrize("prompts", [{}, {"probe_prompt": "query"}])
def test_its_figures_are_those_of_the_encoder_and_reach_the_card(model, data, prompts):
    evaluator = COVEEvaluator(data, **NOISY, name="shop", metrics="eer", **prompts)
    figures = evaluator(model.train())
    embedded = load_embeddings(data, encoder=load_encoder(model, **prompts))
    expected = evaluate(**embedded, **NOISY, metrics="eer").scalars()
    assert figures == pytest.approx({f"shop_{key}": value for key, value in expected.items()}, abs=2e-3)
    assert 0 < figures[evaluator.primary_metric] < 1
    assert model.training
    model.save_pretrained("saved")
    assert "type: tar_far_5e_2" in Path("saved/README.md").read_text("utf-8")


def test_a_diverged_model_gets_0_and_one_warning(model, data):
    evaluator = COVEEvaluator(data, **NOISY)
    with torch.no_grad():
        next(model.parameters()).fill_(torch.nan)
    with pytest.warns(GuaranteeWarning, match="COVEEvaluator: .*NaN"):
        assert evaluator(model, steps=1) == {"tar_far_5e_2": 0}
    assert evaluator(model, steps=2) == {"tar_far_5e_2": 0}


def test_a_set_up_that_could_pick_no_model_is_refused_at_once(data, tmp_path):
    for given, options, message in [
        (data, {"far": 1e-5}, "identities"),
        (data, {"identity_column": "label"}, "go in `data_options`"),
        (data.remove_columns("is_query"), {"far": 0.05, "probe_prompt": "query"}, "needs its side"),
        (write_photos(tmp_path / "photos", "abc"), {}, "embeds texts"),
        (42, {}, "datasets.Dataset or DatasetDict"),
    ]:
        with pytest.raises(ValueError, match=message):
            COVEEvaluator(given, **options)
