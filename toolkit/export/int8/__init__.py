"""INT8: where quantizers go, their scales, and the guard on accuracy."""
