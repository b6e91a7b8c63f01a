"""Video → upright frames, streamed from ffmpeg. The frame of a time is the one that a player shows then."""

import io
import itertools
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from PIL import Image

from ttn_fast.errors import InputError
from ttn_fast.sources.pictures import MAX_PIXELS, SIDE, Unusable, own_limits

_SUFFIXES = {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv"}
_SUFFIXES |= {".ts", ".webm", ".wmv"}
MAX_FRAMES = 1_000_000  # one wrong time stamp can make a short video last for years

_CONTAINERS = "mov,matroska,avi,mpeg,mpegvideo,mpegts,flv,asf,ogg"  # no playlists, which lead to other files
# A seek in these lands between key frames, and decoding starts at the next one.
_WITHOUT_INDEX, _SECONDS_TO_A_KEY_FRAME = {".m2ts", ".mpeg", ".mpg", ".mts", ".ts"}, 12
_BMP_BYTES = 54 + SIDE * SIDE * 3
_SECONDS_FOR_A_FRAME = 30


def is_video(file: Path, first_bytes: Callable[[], bytes]) -> bool:
    """TypeScript shares two suffixes with MPEG-TS, whose first packets always hold a zero byte."""
    if (suffix := file.suffix.lower()) in (".ts", ".mts"):
        with suppress(OSError):  # what cannot be read is then listed as skipped
            return b"\0" in first_bytes()
    return suffix in _SUFFIXES


def require_ffmpeg(video: Path) -> None:
    if not shutil.which("ffmpeg"):
        raise InputError(
            f"{video} is a video, and ffmpeg is not installed. Install it (`apt install ffmpeg`, `brew install ffmpeg` "
            "or `conda install -c conda-forge ffmpeg`), or pass over videos with --fps 0."
        )


def frames(video: Path, fps: float) -> Iterator[tuple[float, bytes]]:
    """Each frame's time, and the frame as a BMP file. Damage raises `Unusable`, after the frames that could be read."""
    command = _command(_sampled(video, fps).filter("scale", SIDE, SIDE))
    with (
        TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        assert process.stdout
        try:
            for number in itertools.count():
                if len(frame := process.stdout.read(_BMP_BYTES)) < _BMP_BYTES:
                    break
                if number == MAX_FRAMES:
                    raise Unusable("video_too_long", f"only its first {MAX_FRAMES:,} frames are embedded")
                yield number / fps, frame
            status = process.wait()
        finally:
            process.kill()
        if status in (-2, -9, -15, 255):  # by a signal from outside, so not the video's fault
            raise ChildProcessError(f"ffmpeg was stopped while it read {video}. Run the same command again.")
        log.seek(0)
        complaint = _first_complaint(log.read(4096))
    if not number:
        raise Unusable("unreadable_video", complaint or "it has no frames")
    if status or complaint:
        raise Unusable("damaged_video", f"{number:,} frames are embedded, to {(number - 1) / fps:g} s: {complaint}")


def frame_at(video: Path, time: float) -> Image.Image:
    seek = max(time - _SECONDS_TO_A_KEY_FRAME * (video.suffix.lower() in _WITHOUT_INDEX), 0)
    options = {"ss": f"{seek:.6f}", "noaccurate_seek": None} if seek else {}
    stream = _sampled(video, 1000, **options).trim(start=f"{time - seek:.6f}").filter("scale", "iw*sar", "ih")
    try:
        done = subprocess.run(
            _command(stream, vframes=1), stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS_FOR_A_FRAME
        )
    except subprocess.TimeoutExpired:
        raise Unusable("unreadable_video", f"no frame after {_SECONDS_FOR_A_FRAME} s of decoding") from None
    if not done.stdout:
        raise Unusable("unreadable_video", _first_complaint(done.stderr) or f"it has no frame at {time:g} s")
    with own_limits():
        return Image.open(io.BytesIO(done.stdout), formats=["BMP"]).copy()


def _sampled(video: Path, fps: float, **options: Any) -> Any:
    import ffmpeg

    require_ffmpeg(video)
    source = ffmpeg.input(
        f"file:{video.absolute()}",  # so that no name is an option or a URL
        protocol_whitelist="file",
        format_whitelist=_CONTAINERS,
        max_pixels=MAX_PIXELS,
        reinit_filter=0,  # or the clock would start again where the frames change size
        **options,
    )
    return source["V:0"].filter("fps", fps=fps, start_time=0, round="up")  # V is video that is not cover art


def _command(stream: Any, **options: Any) -> list[str]:
    output = stream.output("pipe:", format="image2pipe", vcodec="bmp", pix_fmt="bgr24", **options)
    return output.compile(["ffmpeg", "-nostdin", "-loglevel", "error"])


def _first_complaint(log: bytes) -> str:
    return re.sub(r"^(\[.*? @ \w+\] )+", "", log.decode(errors="replace").strip().partition("\n")[0])
