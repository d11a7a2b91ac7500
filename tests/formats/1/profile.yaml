batch: 1-2
traffic: {1: 90, 2: 10}
max-profiles: 2
size: 32
precision: fp32
p99: 500ms
cold-start: 1m
max-memory: 2GB
min-matched: 99%
max-map-drop: 0.3
