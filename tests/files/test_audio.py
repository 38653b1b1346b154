import os

import numpy as np
import pytest
import soundfile

from fairseq_ext.tools.files.audio import BadClip, Clip, Recording, is_audio
from tests.support.sounds import chord, encode, mp3_of_no_stated_length

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 3 * 48000)
KINDS = {
    "wav": ("pcm_s24le", {}),
    "caf": ("pcm_s16le", {}),
    "aiff": ("pcm_s16be", {}),
    "flac": ("flac", {}),
    "mp3": ("libmp3lame", {}),
    "opus": ("libopus", {}),
    "webm": ("libopus", {}),
    "m4a": ("aac", {"movflags": "faststart"}),
}


def read(path, length=0):
    recording = Recording(Clip(path.name, path, length), 16000)
    return np.concatenate(list(recording)), recording.doubt


@pytest.mark.parametrize("suffix", KINDS)
def test_each_format_is_read_whole_and_named_if_it_is_not(tmp_path, suffix):
    codec, options = KINDS[suffix]
    path = encode(tmp_path / f"a.{suffix}", chord(3, 48000), codec, **options)
    samples, doubt = read(path, 3 * 48000)
    assert doubt is None and 0 <= len(samples) - 48000 < 400
    assert np.corrcoef(samples[:48000], chord(3, 16000))[0, 1] > 0.98
    assert read(path, 48000)[1] is None
    whole = encode(path, NOISE, codec, **options).read_bytes()
    path.write_bytes(whole[: len(whole) * 3 // 4])
    assert "seems to be cut short" in read(path)[1]
    with pytest.raises(BadClip, match="the manifest gives it 144000"):
        read(path, 3 * 48000)


@pytest.mark.parametrize("codec", ["adpcm_ms", "adpcm_ima_wav", "pcm_mulaw"])
@pytest.mark.parametrize(("suffix", "at"), [("wav", 28), ("w64", 72)])
def test_a_wrong_byte_rate_is_no_cut(tmp_path, codec, suffix, at):
    path = encode(tmp_path / f"a.{suffix}", NOISE, codec, 8000)
    whole = path.read_bytes()
    # FFmpeg 5 writes this rate for any ADPCM.
    path.write_bytes(whole[:at] + (16000).to_bytes(4, "little") + whole[at + 4 :])
    assert read(path)[1] is None
    path.write_bytes(path.read_bytes()[:50_000])
    assert "seems to be cut short" in read(path)[1]


@pytest.mark.parametrize("suffix", ["flac", "mp3", "opus", "m4a"])
def test_a_hole_in_the_middle_is_named(tmp_path, suffix):
    path = encode(tmp_path / f"a.{suffix}", NOISE, KINDS[suffix][0])
    whole = path.read_bytes()
    half = len(whole) // 2
    path.write_bytes(whole[:half] + bytes(4000) + whole[half + 4000 :])
    assert "or damaged" in read(path)[1]


@pytest.mark.parametrize("order", [1, -1])
def test_an_mp3_that_states_no_length_is_read_whole(tmp_path, order):
    parts = (NOISE[:88200], np.zeros(88200))[::order]
    samples, doubt = read(mp3_of_no_stated_length(tmp_path / "a.mp3", *parts), 4 * 44100)
    assert doubt is None and 4 <= len(samples) / 16000 < 4.1


def test_what_a_browser_records_has_no_length(tmp_path):
    webm = encode(tmp_path / "blob", NOISE, "libopus", format="webm", live="1")
    mp4 = encode(tmp_path / "b", NOISE, "aac", format="mp4", movflags="frag_keyframe+empty_moov")
    for path in (webm, mp4):
        samples, doubt = read(path)
        assert is_audio(path) and doubt is None and 3 <= len(samples) / 16000 < 3.1


def test_files_that_were_joined_may_differ_in_rate(tmp_path):
    parts = encode(tmp_path / "a.mp3", chord(1, 44100), "libmp3lame", 44100).read_bytes()
    parts += encode(tmp_path / "b.mp3", chord(1, 32000), "libmp3lame", 32000).read_bytes()
    (tmp_path / "a.mp3").write_bytes(parts)
    samples, doubt = read(tmp_path / "a.mp3")
    assert doubt is None and 1.95 < len(samples) / 16000 < 2.15


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16000, 2), (44100, 2), (48000, 10)])
def test_any_rate_and_channels_give_the_same_samples(tmp_path, rate, channels):
    # Only the channels' mean is the chord.
    shares = 2 * np.arange(1, channels + 1) / (channels + 1)
    soundfile.write(clip := tmp_path / "a.wav", chord(5, rate)[:, None] * shares, rate)
    samples, _ = read(clip)
    assert len(samples) == 80000
    np.testing.assert_allclose(samples[500:-500], chord(5, 16000)[500:-500], atol=2e-3)


def test_a_tag_in_another_encoding_is_no_fault(tmp_path):
    with soundfile.SoundFile(path := tmp_path / "a.wav", "w", 16000, 1) as sound:
        sound.title = "cafe"
        sound.write(NOISE)
    path.write_bytes(path.read_bytes().replace(b"cafe", "café".encode("cp1252")))
    assert len(read(path)[0]) == len(NOISE)


@pytest.mark.parametrize("name", ["concat:other.wav", "file:other.wav", "-", "a%d.wav"])
def test_a_name_is_never_a_url(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    soundfile.write("other.wav", NOISE, 16000)
    soundfile.write(tmp_path / name, NOISE[:100], 16000, format="WAV")
    assert len(read((tmp_path / name).relative_to(tmp_path))[0]) == 100


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.wav", "ffconcat version 1.0\nfile other.mp3\n"),
        ("a.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_is_not_followed(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text.format(encode(tmp_path / "other.mp3", NOISE, "libmp3lame")))
    with pytest.raises(BadClip, match=f"{name} as audio"):
        read(tmp_path / name)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.wav")
    with pytest.raises(BadClip, match="is a pipe"):
        read(tmp_path / "a.wav")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_manifest_is_no_recording(tmp_path, encoding):
    (tmp_path / "a.tsv").write_text("/clips\n" + "a.wav\t100\n" * 500, encoding=encoding)
    assert not is_audio(tmp_path / "a.tsv")
