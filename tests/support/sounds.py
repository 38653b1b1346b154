"""Sound files of any format, made with PyAV."""

import av
import numpy as np


def chord(seconds, rate):
    time = np.arange(int(seconds * rate)) / rate
    return sum(np.sin(2 * np.pi * hertz * time) for hertz in (220, 1370, 3000)) / 8


def encode(path, samples, codec, rate=48000, *, format=None, quality=None, **options):
    """`options` are the container's. A `quality` makes the bit rate variable."""
    with av.open(str(path), "w", format=format, options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        if quality is not None:
            stream.options = {"flags": "+qscale", "global_quality": str(118 * quality)}
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32)[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def mp3_of_no_stated_length(path, first, then, rate=44100):
    """As from `lame -V5 -t`. Readers estimate its length from the bit rate of its start."""
    how = {"format": "mp3", "quality": 5, "write_xing": "0", "id3v2_version": "0"}
    return encode(path, np.concatenate([first, then]), "libmp3lame", rate, **how)
