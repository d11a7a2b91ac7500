"""Decoding video on the GPU's NVDEC engine, with PyNvVideoCodec."""

from collections.abc import Iterable, Iterator
from typing import Any

from toolkit.errors import Unavailable, summarise
from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.kernels import Kernel
from toolkit.runtime.gpu.pixels import Block, DevicePixels, Pool

_CODECS = {"h264": "H264", "hevc": "HEVC", "vp9": "VP9", "av1": "AV1"}
# The shares of red and blue in luma, by FFmpeg's number for the colour space. BT.601 is the default.
_SHARES = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}
_FULL_RANGE = 2
_BLOCK = 32, 8


def colour_fields(space: int, is_full_range: bool) -> list[int]:
    """The last numbers of nv12.cu's Job."""
    red, blue = _SHARES.get(space, (0.299, 0.114))
    black, gain, chroma = (0, 1.0, 1.0) if is_full_range else (16, 255 / 219, 255 / 224)
    red_v, blue_u, green = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma, 1 - red - blue
    factors = gain, red_v, blue_u * blue / green, red_v * red / green, blue_u
    return [black, *(round(factor * 65536) for factor in factors)]


class VideoDecoder:
    """For a PyAV stream, of which `first` is a frame. Raises `Unavailable` if the GPU cannot decode it."""

    def __init__(self, stream: Any, first: Any, is_live: bool) -> None:
        codec = stream.codec_context.codec.canonical_name
        is_even = not (first.width % 2 or first.height % 2)
        if codec not in _CODECS or first.format.name not in ("yuv420p", "yuvj420p") or not is_even:
            raise Unavailable(f"it is {codec} in {first.format.name}, {first.width}x{first.height}")
        try:
            import PyNvVideoCodec as library
        except (ImportError, RuntimeError) as error:
            raise Unavailable(
                f"PyNvVideoCodec does not load ({summarise(error)}); install wtk[gpu-decode]"
            ) from error
        self._library, kind = library, getattr(library.cudaVideoCodec, _CODECS[codec])
        self.failures = library.PyNvVCException, library.PyNvVCExceptionUnsupported, RuntimeError
        # By default it works four frames behind, which is faster, and which a camera cannot afford.
        latency = getattr(library.DisplayDecodeLatencyType, "LOW" if is_live else "NATIVE")
        self._flag = int(library.VideoPacketFlag.ENDOFPICTURE) * is_live
        self._filter = self._start_codes(stream, codec)
        self._colours = colour_fields(first.colorspace, first.color_range == _FULL_RANGE)
        self._pool, self._stream = Pool(), cuda.Stream()
        try:
            with self._stream:
                self._require_support(kind, codec, first.width, first.height)
                self._kernel = Kernel(self._stream, "nv12", "to_rgb", 11)
                self._decoder = library.CreateDecoder(
                    gpuid=0,
                    codec=kind,
                    cudacontext=int(cuda.primary_context()),  # type: ignore[call-overload]
                    cudastream=self._stream.handle,
                    usedevicememory=True,
                    latency=latency,
                )
        except Exception as error:
            self._stream.close()
            raise error if isinstance(error, Unavailable) else Unavailable(summarise(error)) from None

    def _require_support(self, kind: object, codec: str, width: int, height: int) -> None:
        limits = self._library.GetDecoderCaps(0, kind, self._library.cudaVideoChromaFormat(1), 8)
        sides = ("width", width), ("height", height)
        if not all(limits[f"{side}_min"] <= n <= limits[f"{side}_max"] for side, n in sides):
            raise Unavailable(f"this GPU does not decode {codec} at {width}x{height}")

    @staticmethod
    def _start_codes(stream: Any, codec: str) -> Any:
        """NVDEC takes H.264 and HEVC with start codes, where MP4 and Matroska store lengths."""
        from av.bitstream import BitStreamFilterContext

        return BitStreamFilterContext(f"{codec}_mp4toannexb" if codec in ("h264", "hevc") else "null", stream)

    def decode(self, packets: Iterable[Any]) -> Iterator[tuple[DevicePixels, int | None]]:
        """Frames in the order of display, each with its timestamp."""
        # NVDEC carries a number from each packet to its frame.
        stamps: dict[int, tuple[int | None, bool]] = {}
        for number, packet in enumerate(packets):
            if packet.size:
                stamps[number] = packet.pts, packet.is_discard
                for part in self._filter.filter(packet):
                    data = self._library.PacketData()
                    data.bsl_data, data.bsl, data.pts = part.buffer_ptr, part.size, number
                    data.decode_flag = self._flag
                    yield from self._frames(data, stamps)
        yield from self._frames(self._library.PacketData(), stamps)

    def _frames(
        self, data: object, stamps: dict[int, tuple[int | None, bool]]
    ) -> list[tuple[DevicePixels, int | None]]:
        frames = []
        with self._stream:
            for surface in self._decoder.Decode(data):
                stamp, is_cut_out = stamps.pop(surface.getPTS(), (None, False))
                if not is_cut_out:  # an edit list hides the frames from a key frame up to the cut
                    frames.append((self._to_rgb(surface), stamp))
            self._stream.wait()  # the next call writes over the surfaces
        return frames

    def _to_rgb(self, surface: Any) -> DevicePixels:
        height, width = surface.shape[0] * 2 // 3, surface.shape[1]
        block = Block(self._pool, height * width * 3)
        fields = [
            surface.GetPtrToPlane(0),
            surface.GetPtrToPlane(1),
            block.address,
            width,
            height,
            *self._colours,
        ]
        self._kernel.launch(
            fields, (-(-width // _BLOCK[0]), -(-height // _BLOCK[1]), 1), _BLOCK, self._stream.handle
        )
        return DevicePixels(block.address, (height, width, 3), (width * 3, 3, 1), block)

    def close(self) -> None:
        with self._stream:
            del self._decoder
        self._stream.close()
