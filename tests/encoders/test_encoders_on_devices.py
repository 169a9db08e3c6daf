"""Each family of encoders on a pretend CUDA and Apple GPU, in other precisions, and under its caller's settings."""

import threading
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import pytest
import small_models as small
import soundfile
import torch
from lightning.pytorch import Trainer
from pretend_device import MAY_MIX, pretend
from torchvision.transforms.functional import to_tensor

from cove_lightning import Encoder, Verifier, load_embeddings, load_encoder
from cove_lightning.encoders.machine import Machine

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory'")  # a pretend device pins nothing


def thumbnail(image):
    return to_tensor(image.resize((8, 8))) - torch.tensor([0.5, 0.5, 0.5]).view(3, 1, 1)


def own_model(device="cpu"):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 4, 4, device="cpu"), torch.nn.Flatten())
    return Encoder(layers.to(device), transform=thumbnail)


def on_apple_gpu():
    return own_model("mps")


def save_onnx(_):
    small.export(small.Faces(3, 4, 8, 8), (1, 3, 16, 16), [0])


FAMILIES = {
    "timm": (partial(small.save_timm, name="test_resnet"), {"image_size": 32}),
    "transformers images": (small.save_vit, {}),
    "transformers texts": (small.save_bert, {"pooling": "max"}),
    "speaker": (small.save_speaker_model, {}),
    "sentence-transformers": (small.save_sentences, {}),
    "open_clip": (small.save_open_clip, {}),
    "SpeechBrain": (small.save_speechbrain, {}),
    "ONNX": (save_onnx, {"name": "model.onnx", "preprocessing": "mean=127.5,std=127.5,channels=rgb"}),
    "trigrams": (str, {"name": "trigrams"}),
}


def write_samples(modality):
    """Two samples, and a table that lists them."""
    samples = {"text": ["lost card", "pin"], "image": ["0.png", "1.png"], "audio": ["0.wav", "1.wav"]}[modality]
    for row, (image, clip) in enumerate(zip(small.images(), small.clips()[::2], strict=False)):
        image.save(f"{row}.png")
        soundfile.write(f"{row}.wav", clip["array"][:8000], 16_000)
    Path("rows.csv").write_text(f"{'text' if modality == 'text' else 'path'},identity\n{samples[0]},a\n{samples[1]},b")
    return samples


def assert_near(found, expected, share):
    found = torch.as_tensor(found).cpu()
    assert found.dtype == torch.float32
    assert ((found - expected).norm(dim=1) <= share * expected.norm(dim=1)).all()


@contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_embeds_on_each_device_as_on_the_cpu(family, monkeypatch):
    # WavLM gives this function an empty tensor on the CPU, which it never reads.
    monkeypatch.setattr("pretend_device.MAY_MIX", {*MAY_MIX, "multi_head_attention_forward"})
    save, options = FAMILIES[family]
    save("model")
    options = {"name": "model"} | options
    on_cpu = load_encoder(**options)
    samples = write_samples(on_cpu.modality)
    expected = on_cpu.embed(samples)
    units = torch.randn(20, expected.shape[1])
    from_cpu = Verifier(units, encoder=on_cpu)
    for kind, rounding, share in (("cuda", tf32, 0.01), ("mps", nullcontext, 1e-5)):
        # The caller's autocast and default device must change nothing.
        with pretend(kind), rounding(), torch.autocast(kind, torch.float16):
            with torch.device(kind):
                encoder = load_encoder(**options)
                assert all(each.is_cpu for each in encoder.parameters())
                found = encoder.to(kind).embed(samples)
                description = encoder.description
            assert found.device.type == kind
            assert_near(found, expected, share)
            from_cpu.check_encoder(encoder)
            cached = load_embeddings("rows.csv", encoder=encoder, accelerator=kind, cache_dir=kind, num_workers=0)
            assert_near(cached["embeddings"], expected, share)
            if family not in ("ONNX", "trigrams"):
                mixed = load_encoder(**options, precision="16-mixed").to(kind)
                assert_near(mixed.embed(samples), expected, 0.05)
                from_cpu.check_encoder(mixed)
        Verifier(units, encoder=description).check_encoder(on_cpu)


@pytest.mark.parametrize("family", ["timm", "transformers texts", "speaker", "SpeechBrain"])
def test_weights_of_16_and_64_bits_embed(family):
    save, options = FAMILIES[family]
    save("model")
    encoder = load_encoder("model", **options)
    samples = write_samples(encoder.modality)
    expected = encoder.embed(samples)
    for dtype, share in ((torch.float64, 1e-4), (torch.float16, 0.05), (torch.bfloat16, 0.15)):
        assert_near(encoder.to(dtype).embed(samples), expected, share)
    cached = load_embeddings("rows.csv", encoder=encoder, num_workers=0)
    assert_near(cached["embeddings"], expected, 0.15)


def test_your_own_model_loads_on_an_apple_gpu_and_embeds_under_a_default_device():
    samples = write_samples("image")
    expected = own_model().embed(samples)
    torch.save(own_model().state_dict(), "weights.pt")
    with pretend("mps"):
        assert_near(load_encoder(f"{__name__}:on_apple_gpu", checkpoint="weights.pt").embed(samples), expected, 1e-5)
        for device in ("cpu", "mps"):
            with torch.device("mps"):
                assert_near(own_model(device).embed(samples), expected, 1e-5)
                cached = load_embeddings("rows.csv", encoder=own_model(), accelerator=device, cache_dir=device)
            assert_near(cached["embeddings"], expected, 1e-5)


def test_the_named_card_embeds_and_scores(monkeypatch):
    write_samples("image")
    cards, validate = [], Trainer.validate

    def watched(trainer, *arguments, **options):
        cards.append(str(trainer.strategy.root_device))
        return validate(trainer, *arguments, **options)

    monkeypatch.setattr(Trainer, "validate", watched)
    with pretend("cuda"), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 3)
        load_embeddings("rows.csv", encoder=own_model(), devices="1,", num_workers=0)
        scoring = [Machine(devices=each).scoring_device for each in ("1,", "2,0", [2], "2", 1, "auto")]
        assert Machine(accelerator="cpu", devices="1,").scoring_device == "cpu"
    assert cards == ["cuda:1"]
    assert scoring == ["cuda:1", "cuda:2", "cuda:2", "cuda:0", "cuda:0", "cuda:0"]


def test_threads_that_share_a_training_encoder_each_embed_in_evaluation_mode():
    samples, (second_is_in, first_is_out), found = write_samples("image"), (threading.Event() for _ in "ab"), []
    second = threading.Thread(target=lambda: found.append(encoder.embed(samples)))

    def in_turn(image):
        if threading.current_thread() is second:
            second_is_in.set()
            assert first_is_out.wait(60)
        elif not second_is_in.is_set():
            second.start()
            assert second_is_in.wait(60)
        return thumbnail(image)

    layers = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Flatten(), torch.nn.Dropout())
    encoder = Encoder(layers, transform=in_turn).train()
    layers[1].eval()
    first = encoder.embed(samples)
    first_is_out.set()
    second.join()
    assert torch.equal(first, found[0])
    assert [each.training for each in (encoder, *layers)] == [True, True, False, True]
    assert layers[0].num_batches_tracked == 0


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("wrapped", ["the parent", "the model"])
def test_weights_that_fsdp1_has_sharded_get_no_hash(use_orig_params, wrapped):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    encoder = own_model()
    shard = partial(FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        if wrapped == "the parent":
            shard(torch.nn.Sequential(encoder))
        else:
            encoder.backbone.model = shard(encoder.backbone.model)
        description = encoder.description
    finally:
        torch.distributed.destroy_process_group()
    assert description["weights"] is None
    assert "fingerprint" not in description
