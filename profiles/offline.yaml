# A job that works through stored images. Only throughput and accuracy count, so there is no p99.
# Copy this file and edit it. Each key is the flag of the same name, and a flag overrides it.

batch: [8, 16, 32]
# size: 640

max-memory: 16GB     # leaves room on a 24 GB card
min-matched: 98%     # of the reference's boxes, in FP16 too
# max-map-drop: 0.2  # mAP points under the reference; needs --annotations
