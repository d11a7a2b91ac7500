"""`wtk pipeline`: find the best number of decoding threads and batch size."""
