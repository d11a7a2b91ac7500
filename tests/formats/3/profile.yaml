batch: 1-2
min-map: 40
p99: 500ms
