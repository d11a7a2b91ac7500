# One camera at 30 frames a second, on a box that must come back quickly after a restart.
# Copy this file and edit it. Each key is the flag of the same name, and a flag overrides it.

batch: 1
# size: 384x640      # height x width; without it, the model's own
precision: [fp32, fp16]

p99: 20ms            # leaves 13 of a frame's 33 ms for decoding and for acting on the boxes
cold-start: 10s      # from process start to the first result, with the caches filled
max-memory: 2GB      # on the GPU, the CUDA context included
