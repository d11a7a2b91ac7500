import copy
import functools
import http.server
import itertools
import json
import pickle
import threading

import numpy as np
import pytest

import toolkit
from tests.runtime.media import large, write_clip
from tests.support import assert_finds, noise, scene, wtk
from toolkit.images.decoding import read_image
from toolkit.images.finding import find_images

COUNT = 12
PICTURES = [large(seed) for seed in range(COUNT)]


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def decode(request):
    return request.param


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "a: clip.mp4", PICTURES, movflags="faststart")


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "h264"), ("a.mkv", "hevc"), ("a.ts", "h264"), ("a.h264", "h264"), ("a.webm", "libvpx-vp9")]
    + [("a.nut", codec) for codec in ("h264", "hevc")],
)
def test_frames_come_in_order_with_their_times_and_boxes(tiny, tmp_path, decode, name, codec):
    frames = list(toolkit.frames(write_clip(tmp_path / name, PICTURES, codec), decode=decode))
    assert [frame.index for frame in frames] == list(range(COUNT))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(COUNT) / 10)
    assert isinstance(frames[0].content, np.ndarray) == (decode == "cpu")
    with toolkit.load(tiny, "ort", device="cpu", max_batch=1) as detector:
        for seed, found in zip(range(COUNT), detector.stream(frames, bgr=True), strict=True):
            assert_finds(found, scene(seed), 4)


@pytest.mark.parametrize(
    "form", [{}, {"space": 1}, {"pixel_format": "yuvj420p"}, *({"rotation": turn} for turn in (90, 180, -90))]
)
def test_colours_and_rotation_are_the_originals(tmp_path, decode, form):
    photo = read_image(find_images(None)[0])[:250, :334] // 2 + np.uint8([100, 0, 20])
    stored = np.rot90(photo, -form.get("rotation", 0) // 90)
    for frame in toolkit.frames(write_clip(tmp_path / "a.mp4", [stored] * 3, **form), decode=decode):
        assert np.abs(frame.array().astype(int) - photo).mean() < 3
    assert frame.index == 2


@pytest.mark.parametrize("codec", ["h264", "hevc", "libvpx-vp9"])
@pytest.mark.parametrize("sides", [(512, 256, 512), (256, 512, 256)])
def test_frames_keep_their_own_size_when_it_changes(tmp_path, decode, sides, codec):
    path, header = (tmp_path / "a.ivf", 32) if "vp9" in codec else (tmp_path / f"a.{codec}", 0)
    parts = [write_clip(path, [PICTURES[0][:n, :n]] * 6, codec).read_bytes() for n in sides]
    path.write_bytes(parts[0][:header] + b"".join(part[header:] for part in parts))
    frames = toolkit.frames(path, decode=decode)
    for side, frame in zip(np.repeat(sides, 6), frames, strict=True):
        assert np.abs(frame.array().astype(int) - PICTURES[0][:side, :side]).mean() < 3


def test_a_cut_file_gives_its_frames_and_then_says_so(clip, tmp_path, decode):
    (tmp_path / "cut.mp4").write_bytes(clip.read_bytes()[: clip.stat().st_size * 3 // 4])
    got = []
    with pytest.raises(toolkit.BadInput, match=r"cut short, after \d+ of its 12 frames") as caught:
        got.extend(toolkit.frames(tmp_path / "cut.mp4", decode=decode))
    assert 3 < len(got) < COUNT and f"after {len(got)} of" in str(caught.value)


@pytest.mark.parametrize(
    ("name", "form"), [("a.mkv", {}), ("a.mp4", {"movflags": "frag_every_frame+empty_moov"})]
)
def test_a_cut_file_that_does_not_count_its_frames_says_so_too(tmp_path, name, form):
    path = write_clip(tmp_path / name, [noise(64, 64, seed) for seed in range(40)], **form)
    assert len(list(toolkit.frames(path, decode="cpu"))) == 40
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])
    with pytest.raises(toolkit.BadInput, match=r"cut short, after \d+ frames"):
        list(toolkit.frames(path, decode="cpu"))


def test_frames_pair_with_their_results_through_tee_and_never_without(tiny, clip, decode):
    with toolkit.load(tiny, "ort", device="cpu", max_batch=2) as detector:
        kept, given = itertools.tee(toolkit.frames(clip, decode=decode))
        for frame, found in zip(kept, detector.stream(given, prefetch=False), strict=True):
            assert_finds(found, scene(frame.index), 4)
        assert frame.index == COUNT - 1
        frames = toolkit.frames(clip, decode=decode)
        with pytest.raises(toolkit.BadInput, match="only once"):
            list(zip(frames, detector.stream(frames), strict=True))


def test_a_copied_frame_has_pixels_of_its_own(clip, decode):
    frames = toolkit.frames(clip, decode=decode)
    copies = copy.deepcopy(first := next(frames)), pickle.loads(pickle.dumps(first))
    expected = first.array().copy()
    del first
    assert len(list(frames)) == COUNT - 1
    assert all(np.array_equal(each.array(), expected) for each in copies)


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_a_mirrored_video_is_shown_as_its_file_says(tmp_path, turn):
    path = write_clip(tmp_path / "a.mp4", PICTURES[:1], rotation=turn, hflip=True)
    (frame,) = toolkit.frames(path, decode="cpu")
    assert np.abs(frame.array().astype(int) - np.rot90(PICTURES[0], turn // 90)[:, ::-1]).mean() < 3
    assert frame.array().flags.c_contiguous


@pytest.mark.gpu
def test_a_format_that_the_gpu_lacks_is_warned_of_or_refused(tmp_path, caplog):
    path = write_clip(tmp_path / "a.mp4", PICTURES[:2], pixel_format="yuv444p")
    assert len(list(toolkit.frames(path))) == 2 and "decoded on the CPU: it is h264 in yuv444p" in caplog.text
    with pytest.raises(toolkit.Unavailable, match="cannot be decoded on the GPU"):
        list(toolkit.frames(path, decode="gpu"))


def test_a_url_is_read_and_its_secrets_stay_out_of_messages(tmp_path, decode):
    write_clip(tmp_path / "a.ts", PICTURES)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        frames = toolkit.frames(f"http://{address}/a.ts", decode=decode)
        for index, (frame, picture) in enumerate(zip(frames, PICTURES, strict=True)):
            assert frame.time == pytest.approx(index / 10)
            assert np.abs(frame.array().astype(int) - picture).mean() < 3
        with pytest.raises(toolkit.BadInput, match=f"^http://{address} cannot be read.*404"):
            toolkit.frames(f"http://me:secret@{address}/b.ts?token=secret")
        server.shutdown()


def test_what_is_no_video_is_refused_at_once(tmp_path):
    pytest.importorskip("av")
    (tmp_path / "a.mp4").write_text("not a video")
    for name, complaint in ("a.mp4", "cannot be read as a video"), ("b.mp4", "does not exist"):
        with pytest.raises(toolkit.BadInput, match=complaint):
            toolkit.frames(tmp_path / name)


def test_detect_numbers_the_frames_and_draws_a_video(tiny, clip, tmp_path, decode):
    device = "cuda" if decode == "gpu" else "cpu"
    command = "detect", tiny, clip, "--json", "--backend", "ort", "--device", device, "--decode", decode
    for _ in range(2):  # it replaces its own video
        result = wtk(*command, "--pictures", tmp_path)
        assert result.exit_code == 0, result.stderr
    entries = json.loads(result.stdout)
    for index in range(COUNT):
        labels = [entry["category_id"] for entry in entries if entry["frame"] == index]
        assert sorted(labels) == sorted(scene(index).labels)
    drawn = list(toolkit.frames(tmp_path / clip.name, decode="cpu"))
    assert [frame.time for frame in drawn] == pytest.approx(np.arange(COUNT) / 10)
    changed = np.abs(drawn[5].array().astype(int) - PICTURES[5]).max(2) > 60
    assert 0.005 < changed.mean() < 0.1
    refused = wtk(*command, "--pictures", clip.parent)
    assert refused.exit_code == 2 and "another folder" in refused.stderr


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_no_frame_is_lost_where_sound_is_the_first_stream(tmp_path, decode, name):
    av = pytest.importorskip("av")
    path = write_clip(tmp_path / f"silent-{name}", PICTURES)
    with av.open(path) as silent, av.open(tmp_path / name, "w") as container:
        sound = container.add_stream("aac", 8000, layout="mono")
        video = container.add_stream_from_template(silent.streams.video[0])
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        samples.sample_rate = 8000
        container.mux([*sound.encode(samples), *sound.encode()])
        for packet in (each for each in silent.demux() if each.size):
            packet.stream = video
            container.mux(packet)
    frames = toolkit.frames(tmp_path / name, decode=decode)
    assert (len(list(frames)), frames.lost) == (COUNT, 0)
