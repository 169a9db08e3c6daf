"""Clips as people save them. libsndfile, which release 0.1 read them with, is the reference."""

from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

from cove_lightning.encoders.inputs import clips
from cove_lightning.encoders.inputs.clips import decode_clip

RATE = 16_000


def read_audio(source):
    return decode_clip(source, RATE).value


def tone(rate=RATE, seconds=1, pitch=220):
    return 0.4 * np.sin(2 * np.pi * pitch * np.arange(int(rate * seconds)) / rate)


@pytest.mark.parametrize(("rate", "suffix"), [(8_000, "wav"), (44_100, "flac"), (48_000, "wav")])
def test_stereo_at_any_rate_gives_the_mono_clip(rate, suffix):
    soundfile.write(f"clip.{suffix}", np.stack([2 * tone(rate), np.zeros(rate)], axis=1), rate)
    clip = read_audio(f"clip.{suffix}")
    assert (clip.shape, clip.dtype) == ((RATE,), np.float32)
    assert np.abs(clip - tone())[100:-100].max() < 2e-3


@pytest.mark.parametrize(
    ("suffix", "subtype", "rate", "error"),
    [
        *[("wav", subtype, 44_100, 0) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT")],
        ("wav", "ULAW", 8_000, 0),
        ("flac", "PCM_24", 96_000, 0),
        ("aiff", "PCM_16", 11_025, 0),
        ("nist", "PCM_16", RATE, 0),
        ("ogg", "VORBIS", RATE, 1e-5),
        ("ogg", "OPUS", 48_000, 1e-5),
        ("mp3", None, 44_100, 1e-5),
    ],
)
def test_blocks_give_what_libsndfile_gives_for_the_whole(monkeypatch, suffix, subtype, rate, error):
    monkeypatch.setattr(clips, "_BLOCK_SAMPLES", 3000)
    path = Path(f"clip.{suffix}")
    soundfile.write(path, np.stack([tone(rate, 0.6), tone(rate, 0.6, 530)], axis=1), rate, subtype)
    expected = resample_poly(soundfile.read(path, dtype="float32")[0].mean(axis=1), RATE, rate)
    for source, decoding in [(path, 1), (path.read_bytes(), 2)]:
        decoded = decode_clip(source, RATE, decoding=decoding)
        np.testing.assert_allclose(decoded.value, expected, rtol=0, atol=error)
        assert not decoded.doubts


@pytest.mark.parametrize(("suffix", "subtype"), [("ogg", "OPUS"), ("wav", "MS_ADPCM"), ("wav", "G721_32")])
def test_decoding_1_flags_the_codecs_that_libsndfile_decodes_otherwise(suffix, subtype):
    soundfile.write(f"clip.{suffix}", tone(8_000), 8_000, subtype)
    assert [decode_clip(f"clip.{suffix}", RATE, decoding=each).doubts for each in (1, 2)] == [["decoder"], []]
    assert np.corrcoef(read_audio(f"clip.{suffix}")[:RATE], tone())[0, 1] > 0.98


@pytest.mark.parametrize(("suffix", "codec"), [("m4a", "aac"), ("m4a", "alac"), ("aac", "aac"), ("webm", "libopus")])
def test_what_phones_and_browsers_record_is_read(suffix, codec):
    frame = av.AudioFrame.from_ndarray(tone(48_000)[None].astype(np.float32), "fltp", "mono")
    frame.rate, frame.pts = 48_000, 0
    with av.open(f"clip.{suffix}", "w") as container:
        stream = container.add_stream(codec, rate=48_000, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    clip = read_audio(Path(f"clip.{suffix}").read_bytes())
    if suffix == "aac":  # a bare stream cannot say how long its encoder's lead-in is
        assert np.abs(np.fft.rfft(clip[:RATE])).argmax() == 220
    else:
        assert np.abs(clip - tone())[500:-500].mean() < 0.005


@pytest.mark.parametrize("stated", [0, 1000, 2**32 - 1])
def test_a_flac_is_read_whole_whatever_length_it_states(stated):
    soundfile.write("clip.flac", tone(), RATE)
    content = Path("clip.flac").read_bytes()
    restated = content[:22] + stated.to_bytes(4) + content[26:]
    assert np.array_equal(read_audio(restated), soundfile.read("clip.flac", dtype="float32")[0])


def test_a_flac_with_a_hole_is_refused():
    soundfile.write("clip.flac", np.random.default_rng(0).normal(0, 0.1, 5 * RATE), RATE)
    content = Path("clip.flac").read_bytes()
    with pytest.raises(ValueError, match="damaged"):
        read_audio(content[:50_000] + bytes(9000) + content[59_000:])


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.9), (0.5, -1, 1, -0.5)])
def test_inverted_channels_keep_the_sound(gains):
    soundfile.write("clip.wav", np.outer(tone(), gains), RATE, "FLOAT")
    np.testing.assert_allclose(read_audio("clip.wav"), tone() * np.abs(gains).mean(), atol=1e-6)
    old = decode_clip("clip.wav", RATE, decoding=1)
    np.testing.assert_allclose(old.value, tone() * np.mean(gains), atol=1e-6)
    assert "cancelled" in old.doubts


@pytest.mark.parametrize(
    ("dtype", "bits"), [("i1", 8), ("u1", 8), ("i2", 16), ("u2", 16), ("i4", 32), ("i4", 16), ("i8", 16), ("i8", 32)]
)
def test_integers_are_brought_to_the_scale_of_a_file(dtype, bits):
    samples = np.round((tone() + dtype.startswith("u")) * 2 ** (bits - 1)).astype(dtype)
    source = {"array": samples, "sampling_rate": RATE}
    np.testing.assert_allclose(read_audio(source), tone(), atol=max(2.0**-bits, 1e-7) * 1.01)
    old = decode_clip(source, RATE, decoding=1)
    assert (old.value.max(), old.doubts) == (np.float32(samples.max()), ["unscaled"])


def test_a_clip_past_the_limit_is_refused_before_it_is_decoded(monkeypatch):
    soundfile.write("clip.wav", np.zeros(100 * 7300), 100)
    monkeypatch.delattr(clips, "_Mixer")
    for source in ("clip.wav", {"array": np.zeros(7300), "sampling_rate": 1}):
        with pytest.raises(ValueError, match="limit of 120 minutes"):
            read_audio(source)


def test_a_clip_that_hides_its_length_meets_the_limit_too():
    soundfile.write("clip.flac", np.zeros(3 * 3600 * 100), 100)  # three hours, at 100 samples a second
    content = Path("clip.flac").read_bytes()
    with pytest.raises(ValueError, match="longer than the limit"):
        read_audio(content[:22] + bytes(4) + content[26:])


def test_only_a_files_own_sound_is_read(tmp_path):
    soundfile.write("clip.mp3", tone(), RATE)
    Path("list.wav").write_text("ffconcat version 1.0\nfile clip.mp3\n")
    Path("list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nclip.mp3\n#EXT-X-ENDLIST\n")
    for name in ("list.wav", "list.m3u8"):
        with pytest.raises(ValueError, match="not audio in a known format"):
            read_audio(name)
    for url in (f"file:{tmp_path}/clip.mp3", "concat:clip.mp3|clip.mp3"):
        with pytest.raises(FileNotFoundError):
            read_audio(url)
