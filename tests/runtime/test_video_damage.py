"""Videos that are damaged, or that are not what they seem."""

import functools
import http.server
import shutil
import socket
import ssl
import subprocess
import threading
from fractions import Fraction

import numpy as np
import pytest

import toolkit
from tests.runtime.media import large, write_clip
from tests.support import scene, wtk
from toolkit.images.decoding import read_image
from toolkit.images.finding import find_images
from toolkit.runtime.video import opening

av = pytest.importorskip("av")
COUNT = 100
DECODE = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
KINDS = [
    ("mp4", "h264"),
    ("mkv", "h264"),
    ("webm", "libvpx-vp9"),
    ("avi", "h264"),
    ("avi", "mpeg4"),
    ("ts", "h264"),
]


def moving(path, codec="h264", stamps=range(COUNT), scale=1, rate=25, options=None, **settings):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate)
        stream.width = stream.height = 96 * scale
        for name, value in ({"gop_size": 25} | settings).items():
            setattr(stream.codec_context, name, value)
        for index, stamp in enumerate(stamps):
            frame = av.VideoFrame.from_ndarray(np.roll(large(1, scale), index, 1), "rgb24")
            frame.pts, frame.time_base = stamp, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def packets_of(path):
    with av.open(str(path)) as container:
        return [(each.pos, each.size) for each in container.demux() if each.size]


def damaged(path, at, junk=b"\xff" * 8):
    content = bytearray(path.read_bytes())
    content[at : at + len(junk)] = junk
    (copy := path.with_stem("damaged")).write_bytes(content)
    return copy


@pytest.mark.parametrize(("suffix", "codec"), KINDS)
def test_damage_anywhere_among_the_frames_is_counted(tmp_path, caplog, suffix, codec):
    path, random, losses = moving(tmp_path / f"a.{suffix}", codec), np.random.default_rng(0), 0
    (first, _), *_, (last, _) = packets_of(path)
    for at in random.integers(first + 100, last - 400, 24):
        caplog.clear()
        frames = toolkit.frames(damaged(path, at, random.bytes(8)), decode="cpu")
        try:
            times = [frame.time for frame in frames]
        except toolkit.BadInput as error:
            assert "cut short" in str(error) or "no frame" in str(error)
            continue
        assert bool(frames.lost) == ("is damaged" in caplog.text) == (len(times) < COUNT)
        assert (np.diff(times) > 0).all()
        losses += bool(frames.lost)
    assert losses


@pytest.mark.parametrize(("suffix", "codec"), KINDS)
def test_a_variable_frame_rate_is_no_damage(tmp_path, caplog, suffix, codec):
    stamps = [index + index // 7 + 30 * (index // 40) for index in range(COUNT)]
    settings = {"max_b_frames": 0} if suffix == "avi" else {}  # it cannot state their times
    frames = toolkit.frames(moving(tmp_path / f"a.{suffix}", codec, stamps, **settings), decode="cpu")
    assert [frame.time for frame in frames] == pytest.approx(np.array(stamps) / 25, abs=0.002)
    assert not frames.lost and not caplog.text


@pytest.mark.parametrize("rate", [24, Fraction(30000, 1001), 30, 60, 240])
def test_times_rounded_to_milliseconds_neither_fake_a_loss_nor_hide_one(tmp_path, rate):
    path = moving(tmp_path / "a.mkv", stamps=range(150), rate=rate)
    frames = toolkit.frames(path, decode="cpu")
    assert (len(list(frames)), frames.lost) == (150, 0)
    frames = toolkit.frames(damaged(path, packets_of(path)[70][0] - 3), decode="cpu")
    assert 150 - len(list(frames)) == frames.lost > 0


@pytest.mark.parametrize("name", ["a.avi", "a.mp4"])
def test_a_cut_between_two_packets_is_seen(tmp_path, name):
    options = {"movflags": "frag_keyframe+empty_moov"} if name == "a.mp4" else None
    path = moving(tmp_path / name, options=options, max_b_frames=0)
    path.write_bytes(path.read_bytes()[: sum(packets_of(path)[60])])
    with pytest.raises(toolkit.BadInput, match="cut short, after 61"):
        list(toolkit.frames(path, decode="cpu"))


@pytest.mark.parametrize("decode", DECODE)
def test_one_bad_packet_costs_one_frame(tmp_path, caplog, decode):
    path = moving(tmp_path / "a.mp4", scale=3, max_b_frames=0)
    frames = toolkit.frames(damaged(path, packets_of(path)[49][0]), decode=decode)
    assert [round(frame.time * 25) for frame in frames] == [*range(49), *range(50, COUNT)]
    assert frames.lost == 1 and "1 of its 100 frames" in caplog.text


def test_detect_warns_of_lost_frames_and_strict_fails(tiny, tmp_path):
    path = moving(tmp_path / "a.mkv")
    command = "detect", tiny, damaged(path, packets_of(path)[30][0] - 3), "--json", "--device", "cpu"
    result = wtk(*command)
    assert result.exit_code == 0 and "20 of its 100 frames" in result.stderr
    assert wtk(*command, "--strict").exit_code == 1


@pytest.mark.parametrize("decode", DECODE)
def test_b_frames_have_their_own_times_also_in_avi_and_across_a_join(tmp_path, decode):
    part = moving(tmp_path / "a.ts", stamps=range(COUNT // 2), scale=3).read_bytes()
    (tmp_path / "a.ts").write_bytes(2 * part)
    for name in "a.avi", "a.mp4", "a.mkv", "a.h264":
        moving(tmp_path / name, scale=3, max_b_frames=3)
    for path in tmp_path.iterdir():
        frames = list(toolkit.frames(path, decode=decode))
        assert [frame.time for frame in frames] == pytest.approx(np.arange(COUNT) / 25), path.name
        for frame in frames[:12]:
            errors = [
                np.abs(frame.array() - np.roll(large(1, 3), at, 1).astype(int)).mean() for at in range(14)
            ]
            assert np.argmin(errors) == frame.index


@pytest.mark.parametrize("decode", DECODE)
@pytest.mark.parametrize(("ratio", "rotation"), [(Fraction(2), 0), (Fraction(3, 4), 0), (Fraction(2), 90)])
def test_pixels_are_made_square(tmp_path, decode, ratio, rotation):
    shown = large(1)
    stored = av.VideoFrame.from_ndarray(shown, "rgb24").to_ndarray(width=int(384 / ratio), format="rgb24")
    path = write_clip(tmp_path / "a.mp4", [stored] * 2, rotation=rotation, aspect=ratio)
    for frame in toolkit.frames(path, decode=decode):
        assert np.abs(frame.array().astype(int) - np.rot90(shown, rotation // 90)).mean() < 3


def test_pq_is_mapped_to_what_an_sdr_camera_would_give(tmp_path):
    photo = read_image(find_images(None)[0])[:128, :128]
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
    light = ((photo / 255) ** 2.4 @ to_bt2020.T * 203 / 10_000) ** 0.1593
    coded = ((0.8359 + 18.8516 * light) / (1 + 18.6875 * light)) ** 78.84
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("hevc", 25, {"crf": "4", "x265-params": "log-level=none"})
        stream.width, stream.height, stream.pix_fmt = 128, 128, "yuv420p10le"
        context = stream.codec_context
        context.color_trc, context.color_primaries, context.colorspace = 16, 9, 9
        frame = av.VideoFrame.from_ndarray((coded * 65535).astype(np.uint16), "rgb48le")
        container.mux(
            [*stream.encode(frame.reformat(format="yuv420p10le", dst_colorspace=9)), *stream.encode()]
        )
    (frame,) = toolkit.frames(tmp_path / "a.mkv", decode="cpu")
    assert np.abs(frame.array().astype(int) - photo).mean() < 5


@pytest.mark.parametrize("prefix", ["", "file://"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.mp4", "ffconcat version 1.0\nfile other.ts\n"),
        (
            "a.m3u8",
            "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:4,\nother.ts\n#EXT-X-ENDLIST\n",
        ),
    ],
)
def test_a_playlist_is_not_followed(tmp_path, prefix, name, text):
    assert next(
        toolkit.frames(f"{prefix}{write_clip(tmp_path / 'other.ts', [scene(0).pixels] * 9)}", decode="cpu")
    )
    (tmp_path / name).write_text(text)
    with pytest.raises(toolkit.BadInput, match="It is a playlist"):
        toolkit.frames(f"{prefix}{tmp_path / name}")


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rtsp://cam:554/user=admin&password=secret&channel=1.sdp", "rtsp://cam:554"),
        ("rtsp://10.0.0.2:554/user=a@b_password=secret", "rtsp://10.0.0.2:554"),
        ("rtsp://admin:se@cret@cam/live?token=secret", "rtsp://cam"),
        ("rtsp://admin:se/cr#et@cam:8554/live", "rtsp://cam:8554"),
        ("rtsp://admin:1234/secret@cam/live", "rtsp://cam"),
        ("https://[::1]:8443#secret", "https://[::1]:8443"),
    ],
)
def test_a_url_is_named_by_its_scheme_host_and_port(url, name):
    assert opening.name_of(url) == name


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_a_certificate_must_be_trusted(tmp_path, monkeypatch):
    write_clip(tmp_path / "a.ts", [scene(0).pixels] * 3)
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-keyout",
        key,
        "-out",
        certificate,
    ]
    names = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*command, *names], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"https://localhost:{server.server_port}/a.ts"
        with pytest.raises(toolkit.BadInput, match="certificate"):
            toolkit.frames(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert len(list(toolkit.frames(url, decode="cpu"))) == 3
        server.shutdown()


@pytest.mark.parametrize(("sent", "error"), [(0, toolkit.BadInput), (0.9, toolkit.Unavailable)])
def test_a_stall_is_a_time_out(tmp_path, monkeypatch, sent, error):
    content = moving(tmp_path / "a.ts", stamps=range(300)).read_bytes()
    monkeypatch.setattr(opening, "TIMEOUT_S", 1)
    held = []

    def serve():
        held.append(connection := server.accept()[0])
        connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + content[: int(sent * len(content))])

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        with pytest.raises(error, match="sent nothing for 1 s"):
            list(toolkit.frames(f"http://127.0.0.1:{server.getsockname()[1]}/a.ts", decode="cpu"))
        held[0].close()
