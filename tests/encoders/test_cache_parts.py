"""A part of the cache serves only the inputs and the encoder that it was made for."""

import json
import shutil
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

import pytest
import safetensors.torch
import small_models as small
import torch

from cove_lightning import load_encoder
from cove_lightning.encoders.cache import EmbeddingCache

HASHES = ["aa", "bb", "cc"]
EMBEDDINGS = torch.arange(1.0, 13).reshape(3, 4)


def cache_of(encoder):
    return EmbeddingCache("cache", encoder, encoder.description)


@pytest.fixture
def encoder():
    small.save_bert("model")
    return load_encoder("model")


def write_released_part(encoder, decoders, embeddings=EMBEDDINGS):
    """As release 0.1 names and writes it."""
    deciding = {
        key: value for key, value in small.as_released(encoder).items() if key not in ("name", "local", "revision")
    }
    key = json.dumps([deciding, encoder.backbone.recipe.configuration, list(map(version, decoders))], sort_keys=True)
    folder, listing = Path("cache", f"v1-{sha256(key.encode()).hexdigest()[:24]}"), " ".join(HASHES)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{sha256(listing.encode()).hexdigest()[:24]}.safetensors"
    safetensors.torch.save_file({"embeddings": embeddings}, path, {"hashes": listing})
    return path


def test_no_changed_byte_of_a_part_gives_a_wrong_embedding(encoder):
    cache = cache_of(encoder)
    cache.add(HASHES, EMBEDDINGS)
    (path,) = cache.folder.iterdir()
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert not cache.hashes(), place
    with pytest.raises(OSError, match="vanished"):
        cache.read(HASHES)
    cache.add(HASHES, EMBEDDINGS)
    assert torch.equal(cache.read(HASHES[::-1]), EMBEDDINGS.flip(0))


def test_parts_of_another_encoder_are_passed_over(encoder):
    cache = cache_of(encoder)
    cache.add(HASHES, EMBEDDINGS)
    other = cache_of(load_encoder("model", precision="bf16"))
    shutil.copytree(cache.folder, other.folder)
    assert not other.hashes()
    # The hash of the weights does not see two of them trade places.
    embeddings = encoder.backbone.model.embeddings
    embeddings.LayerNorm.weight, embeddings.LayerNorm.bias = embeddings.LayerNorm.bias, embeddings.LayerNorm.weight
    swapped = cache_of(encoder)
    assert (swapped.folder, swapped.hashes()) == (cache.folder, set())
    swapped.add(HASHES, -EMBEDDINGS)
    assert torch.equal(cache.read(HASHES), -swapped.read(HASHES))


def test_noise_in_the_fingerprint_keeps_the_cache(encoder):
    cache_of(encoder).add(HASHES, EMBEDDINGS)
    description = encoder.description
    *rest, last = description["fingerprint"]["sketches"][0].split()
    description["fingerprint"]["sketches"][0] = " ".join([*rest, str(int(last) + 1)])
    assert EmbeddingCache("cache", encoder, description).hashes() == set(HASHES)


def test_released_parts_of_texts_serve_unless_they_show_damage(encoder):
    path = write_released_part(encoder, ["tokenizers"])
    assert torch.equal(cache_of(encoder).read(HASHES), EMBEDDINGS)
    whole = path.read_bytes()
    for damaged in (whole[:-16] + bytes(16), whole.replace(b"aa bb", b"bb aa")):
        path.write_bytes(damaged)
        assert not cache_of(encoder).hashes()


@pytest.mark.parametrize(
    ("save", "decoders"), [(small.save_vit, ["pillow", "torchvision"]), (small.save_wav2vec2, ["soundfile", "scipy"])]
)
def test_released_parts_of_media_serve_only_decoding_1(save, decoders):
    save("model")
    encoder = load_encoder("model")
    path, cache = write_released_part(encoder, decoders), cache_of(encoder)
    shutil.copytree(path.parent, cache.folder)
    assert not cache.hashes()
    with pytest.warns(UserWarning, match="decoding 1"):
        old = cache_of(load_encoder(small.as_released(encoder)))
    assert torch.equal(old.read(HASHES), EMBEDDINGS)
    old.add(["dd"], EMBEDDINGS[:1])
    assert (len(old.hashes()), cache.hashes()) == (4, set())


def test_flags_outlast_the_run(encoder):
    cache_of(encoder).add_doubts(HASHES, [[], ["cut", "unknown"], []])
    assert cache_of(encoder).doubts(["bb", "aa"]) == [["cut", "unknown"], []]
