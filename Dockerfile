# A serving host, without PyTorch. docs/install.md shows how to build and run it.

# This image has a C compiler, which wtk's wheel needs for the GPU's decoders.
FROM python:3.12 AS wheel
WORKDIR /wtk
COPY . .
RUN pip wheel --no-deps --wheel-dir dist .

FROM python:3.12-slim
WORKDIR /wtk
ENV PIP_NO_CACHE_DIR=1
COPY requirements-serving.txt .
RUN pip install -r requirements-serving.txt
# Name the TensorRT release that built your engines.
ARG LIBRARIES="tensorrt av nvidia-nvjpeg<13.1"
RUN pip install $LIBRARIES
COPY --from=wheel /wtk/dist dist
RUN pip install --no-deps dist/wtk-*.whl

# Without "video", the container gets no NVDEC library from the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
# Mount a volume here, so that a new container does not compile kernels again.
ENV CUDA_CACHE_PATH=/cache
WORKDIR /app
CMD ["wtk", "doctor"]
