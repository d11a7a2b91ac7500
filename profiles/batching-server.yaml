# A server that gathers requests into batches: mostly small ones, and full ones at peak times.
# Copy this file and edit it. Each key is the flag of the same name, and a flag overrides it.

# Calls at each batch size. These are an example: use your own, or name a log or a table
# beside this file, as in `traffic: requests.log`.
traffic: {1: 450, 2: 200, 3: 100, 4: 60, 5: 40, 6: 30, 7: 20, 8: 100}
max-profiles: 4      # each TensorRT profile adds to build time, engine size and start-up time
# size: 640

p99: 50ms            # of that traffic from a fresh process, so stalls count
cold-start: 30s      # how long a new replica may take to answer
max-memory: 8GB
min-matched: 98%     # of the reference's boxes, in FP16 too
