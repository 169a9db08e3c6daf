"""Names that lead nowhere, the default model for clips, and what a model declares about its score."""

from pathlib import Path

import pytest
import small_models as small
import soundfile
import torch

from cove_lightning import Verifier, load_embeddings, load_encoder
from cove_lightning.encoders.cache import EmbeddingCache


def test_a_gated_model_is_called_gated(hub):
    hub.add("them/model", {"config.json": b"{}"}, gated=True)
    with pytest.raises(ValueError, match=r"is gated\. Accept its terms .*/them/model"):
        load_encoder("them/model")


def test_a_mistyped_folder_is_called_that(hub):
    Path("models/faces").mkdir(parents=True)
    for name in ("./models/facse", Path("models/facse").absolute(), "runs/models/faces", "~/no such model"):
        with pytest.raises(ValueError, match=r"^There is no folder"):
            load_encoder(name)
    assert not hub.requests
    with pytest.raises(ValueError, match=r"^There is no folder models/facse\. Did you mean models/faces\?"):
        load_encoder("models/facse")


def test_the_default_for_clips_embeds_with_its_speaker_head(cove, hub):
    model = small.save_speaker_model("model")
    hub.add("microsoft/wavlm-base-plus-sv", small.files_of("model"))
    for row, clip in enumerate(small.clips()[::2]):
        Path(f"voices/speaker{row}").mkdir(parents=True)
        soundfile.write(f"voices/speaker{row}/0.wav", clip["array"], 16_000, "FLOAT")
    cove("embed", "--data", "voices", "--num-workers", 0)
    saved = load_embeddings("cove-embeddings.npz")
    waves = torch.stack([torch.tensor(clip["array"]) for clip in small.clips()[::2]])
    expected = model((waves - waves.mean(1, True)) / waves.std(1, correction=0, keepdim=True)).embeddings
    torch.testing.assert_close(torch.as_tensor(saved["embeddings"]), expected, atol=1e-3, rtol=1e-3)
    assert (saved.encoder["name"], saved.encoder["pooling"]) == ("microsoft/wavlm-base-plus-sv", "xvector")


def test_a_declared_dot_product_is_recorded_and_changes_no_check_or_cache():
    from sentence_transformers.sentence_transformer.modules import Normalize

    small.save_sentences("dot", similarity_fn_name="dot")
    encoder = load_encoder("dot")
    earlier = encoder.description
    assert earlier.pop("similarity") == "dot"
    Verifier(torch.randn(20, 16), encoder=earlier).check_encoder(encoder)
    assert EmbeddingCache(None, encoder, earlier).folder == EmbeddingCache(None, encoder, encoder.description).folder
    small.save_sentences("unit", Normalize(), similarity_fn_name="dot")
    assert "similarity" not in load_encoder("unit").description
