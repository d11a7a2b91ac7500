"""Build an ONNX file with TensorRT-RTX, and print how many of the engine's convolutions take INT8.

It imports nothing else, so that it runs in an environment of its own. With no GPU an engine cannot be loaded
for its inspector, but the builder logs the same layer information.
"""

import re
import sys

import tensorrt_rtx as trt


class Log(trt.ILogger):
    def __init__(self):
        super().__init__()
        self.lines = []

    def log(self, severity, message):
        self.lines += message.splitlines()
        if int(severity) <= int(trt.ILogger.ERROR):
            print(message, file=sys.stderr)


def main(path):
    builder = trt.Builder(log := Log())
    network, config, profile = (
        builder.create_network(0),
        builder.create_builder_config(),
        builder.create_optimization_profile(),
    )
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(path):
        sys.exit(f"{path} does not parse.")
    source = network.get_input(0)
    profile.set_shape(source.name, *[(1, *source.shape[1:])] * 3)
    config.add_optimization_profile(profile)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if builder.build_serialized_network(network, config) is None:
        sys.exit(f"{path} does not build.")
    # One layer can hold several convolutions that read the same input.
    layers = [
        line
        for line in log.lines
        if re.match(r"Name: .*?, LayerType: correlation, Inputs: \[ \{[^}]*Int8", line)
    ]
    print(len({name for line in layers for name in re.findall(r"\[ONNX Layer: ([^]]*/Conv)\]", line)}))


if __name__ == "__main__":
    main(sys.argv[1])
