"""From a file, bytes or an array to a float32 mono clip at a model's rate."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate, groupby
from math import gcd
from typing import Any

import av
import numpy as np
from scipy.signal import resample_poly

from cove_lightning.core.doubts import Doubt
from cove_lightning.encoders.inputs.decoded import NEWEST_DECODING, Decoded, open_file

MOST_SECONDS = 2 * 3600
MOST_RATE = 768_000
# Containers that hold their own sound. Playlists, which name other files or URLs, are left out, and no protocol is
# allowed by which FFmpeg could open anything itself.
_OPTIONS = {
    "format_whitelist": "wav,w64,flac,ogg,mp3,aac,mov,matroska,asf,aiff,au,caf,nistsphere,amr,voc,ircam,avr,epaf,pvf",
    "protocol_whitelist": "none",
}
# Their last frame is filled up, and the container says where the sound ends.
_PADDED_CODECS = ("vorbis", "aac")
_G721_TAG = "@\0\0\0"
_BLOCK_SAMPLES = 2**20
_SILENCE = 1e-4
_INVERTED_CORRELATION = -0.5


def decode_clip(source: Any, rate: int, shortest: int = 1, decoding: int = NEWEST_DECODING["audio"]) -> Decoded:
    """The clip and its doubts, from a file or a mapping with `array` and `sampling_rate`.

    Decoding 1 mixes inverted channels as they are, and does not scale an array of integers.
    """
    if isinstance(source, Mapping) and "array" in source:
        clip, doubts = _from_array(source, rate, decoding)
    else:
        clip, doubts = _from_file(source, rate, decoding)
    if len(clip) < shortest:
        raise ValueError(f"it lasts {len(clip) / rate:.3f} s, and the model needs {shortest / rate:.3f} s")
    if not np.isfinite(swing := np.ptp(clip)):
        raise ValueError("some of its samples are not finite")
    return Decoded(clip, doubts + [Doubt.BLANK] * bool(swing < _SILENCE), (len(clip), zlib.crc32(clip.data)))


def _from_array(source: Mapping[str, Any], rate: int, decoding: int) -> tuple[np.ndarray, list[Doubt]]:
    samples, own_rate = np.asarray(source["array"]), int(source.get("sampling_rate") or 0)
    if samples.ndim != 1:
        raise ValueError(f"its array must be mono, found the shape {samples.shape}")
    _require_length(len(samples) / _checked_rate(own_rate))
    integers = samples.dtype.kind in "iu" and len(samples) > 0
    if integers and decoding > 1:
        samples = _scaled(samples, _bits_in_use(samples))
    clip = _joined(_resampled([samples.astype(np.float32, copy=False)], own_rate, rate))
    return clip, [Doubt.UNSCALED] * (integers and decoding == 1)


def _bits_in_use(samples: np.ndarray) -> int:
    """Lists and table columns widen 16-bit samples to 32 or 64 bits without scaling them."""
    signed, own = samples.dtype.kind == "i", 8 * samples.itemsize
    needed = max(int(samples.max()), -1 - int(samples.min())).bit_length() + signed
    return next(bits for bits in ((16, 32, 64) if own > 16 else (own,)) if needed <= bits)


def _scaled(samples: np.ndarray, bits: int) -> np.ndarray:
    floats = samples.astype(np.float32, copy=False)
    if samples.dtype.kind == "f":
        return floats
    return floats / np.float32(2 ** (bits - 1)) - np.float32(samples.dtype.kind == "u")


def _from_file(source: Any, rate: int, decoding: int) -> tuple[np.ndarray, list[Doubt]]:
    with _sound(source) as stream:
        doubts = [Doubt.DECODER] * (decoding == 1 and _differs_from_libsndfile(stream.codec_context))
        # A header can be wrong, so its claim is checked against the packets, which need no decoding.
        if (stream.container.duration or 0) / av.time_base > MOST_SECONDS:
            for ticks in accumulate(packet.duration or 0 for packet in stream.container.demux(stream)):
                _require_length(ticks * stream.time_base)
    mixer = _Mixer()
    clip = mixer.read(source, rate)
    inverted = mixer.inverted_channels()
    if inverted and decoding > 1:
        del clip
        return _Mixer(inverted).read(source, rate), doubts
    return clip, doubts + [Doubt.CANCELLED] * bool(inverted)


def _differs_from_libsndfile(codec: Any) -> bool:
    """libsndfile, which calibrated decoding 1, decodes Opus at the rate in its header, and FFmpeg at 48 kHz."""
    if codec.name == "opus":
        return int.from_bytes((codec.extradata or b"")[12:16], "little") <= 24_000
    return codec.name in ("adpcm_ms", "gsm_ms", "g726")


class _Mixer:
    """Averages a file's channels block by block, and learns on the way which of them cancel the others."""

    def __init__(self, inverted: Mapping[int, np.ndarray] | None = None) -> None:
        # Both are by the number of channels, which can change within a file.
        self._signs = inverted or {}
        self._covariances: dict[int, np.ndarray] = {}

    def read(self, source: Any, rate: int) -> np.ndarray:
        with _sound(source) as stream:
            runs = groupby(_blocks(stream), key=lambda block: block[0])
            return _joined(
                part for own, run in runs for part in _resampled((self._mix(block) for _, block in run), own, rate)
            )

    def inverted_channels(self) -> dict[int, np.ndarray]:
        """The signs that bring the channels into phase, where any is out of it."""
        found = {}
        for channels, covariance in self._covariances.items():
            power = covariance.diagonal()
            against = covariance[power.argmax()] < _INVERTED_CORRELATION * np.sqrt(power * power.max())
            if against.any():
                found[channels] = np.where(against == against[0], 1, -1).astype(np.float32)
        return found

    def _mix(self, block: np.ndarray) -> np.ndarray:
        channels = len(block)
        if channels > 1:
            centred = block - block.mean(axis=1, keepdims=True)
            self._covariances[channels] = self._covariances.get(channels, 0) + centred @ centred.T
        return (block * self._signs[channels][:, None] if channels in self._signs else block).mean(axis=0)


@contextmanager
def _sound(source: Any) -> Iterator[Any]:
    """The first audio stream of a file."""
    try:
        with open_file(source) as file:
            if not file.read(1):
                raise ValueError("it is empty")
            file.seek(0)
            with av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore") as container:
                if not container.streams.audio or container.streams.audio[0].codec_context is None:
                    raise ValueError("it has no sound track that can be decoded")
                yield container.streams.audio[0]
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise ValueError("it is damaged, or is not audio in a known format such as WAV, FLAC, MP3 or M4A") from error


def _blocks(stream: Any) -> Iterator[tuple[int, np.ndarray]]:
    """The rate and the `(channels, samples)` floats of each stretch of a stream."""
    seconds = 0.0
    for (rate, channels), frames in groupby(_frames(stream), lambda each: (each.rate, each.layout.nb_channels)):
        pending: list[np.ndarray] = []
        held = 0
        for frame in frames:
            if held >= _BLOCK_SAMPLES:
                yield rate, np.concatenate(pending, axis=1)
                pending, held = [], 0
            seconds += frame.samples / _checked_rate(rate)
            _require_length(seconds)
            samples = frame.to_ndarray()
            samples = samples if frame.format.is_planar else samples.reshape(-1, channels).T
            pending.append(_scaled(samples, 8 * samples.itemsize))
            held += samples.size
        if stream.codec_context.name in _PADDED_CODECS and stream.duration:
            padding = round((seconds - stream.duration * stream.time_base) * rate)
            if 0 < padding < pending[-1].shape[1]:
                pending[-1] = pending[-1][:, :-padding]
        yield rate, np.concatenate(pending, axis=1)


def _frames(stream: Any) -> Iterator[Any]:
    container, decoder, expected = stream.container.format.name, stream.codec_context, None
    if decoder.name == "g726" and decoder.codec_tag == _G721_TAG:  # FFmpeg takes its bits in the wrong order
        decoder = av.CodecContext.create("g726le", "r")
        decoder.sample_rate, decoder.layout = stream.rate, stream.layout
        decoder.options = {"bits_per_coded_sample": "4"}
    # FFmpeg misjudges the end of a short Vorbis clip, so its lead-in is dropped here and its padding in `_blocks`.
    lead_in = int(decoder.name == "vorbis")
    if lead_in:
        decoder.options = {"flags2": "+skip_manual"}
    for index, packet in enumerate(stream.container.demux(stream)):
        if container == "flac" and packet.pts is not None:  # FFmpeg passes over damaged frames without a word
            if expected is not None and packet.pts > expected:
                raise ValueError("it is damaged: some of its sound is missing")
            expected = packet.pts + packet.duration
        try:
            frames = decoder.decode(packet)
            yield from frames if index >= lead_in else ()
        except av.InvalidDataError:
            # Players pass over the tags and padding between MP3 frames, and over half a sample at the end of a WAV.
            if container != "mp3" and not decoder.name.startswith("pcm_"):
                raise


def _resampled(blocks: Iterable[np.ndarray], own_rate: int, rate: int) -> Iterator[np.ndarray]:
    """What `resample_poly` gives for the joined blocks, without holding them all."""
    if own_rate == rate:
        yield from blocks
        return
    up, down = rate // gcd(rate, own_rate), own_rate // gcd(rate, own_rate)
    # Further than its filter reaches, and a multiple of `down` so that every piece starts in the same phase.
    margin = down * (10 * max(up, down) // (up * down) + 2)
    held, done = np.empty(0, np.float32), 0
    for block in blocks:
        held = np.concatenate([held, block])
        ready = (len(held) - margin) // down * down
        if ready > margin:
            yield resample_poly(held, up, down)[done * up // down : ready * up // down]
            held, done = held[ready - margin :], margin
    if len(held):
        yield resample_poly(held, up, down)[done * up // down :]


def _joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.float32), *parts], dtype=np.float32)


def _checked_rate(rate: int) -> int:
    if not 0 < rate <= MOST_RATE:
        raise ValueError(f"its sampling_rate must be between 1 and {MOST_RATE:,}, found {rate:,}")
    return rate


def _require_length(seconds: float) -> None:
    if seconds > MOST_SECONDS + 1:  # codecs pad the end
        raise ValueError(f"it lasts longer than the limit of {MOST_SECONDS // 60} minutes. Split it into shorter clips")
