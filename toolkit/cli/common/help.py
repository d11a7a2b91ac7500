"""`--help`: commands and options under headings, and examples."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

_COMMANDS = {
    "From a model to a deployment": "export build-engine compare",
    "Use the result": "report detect triton",
    "Look for faults": "doctor soak pipeline",
}
# By parameter name, so that an option has the same place in every command.
_OPTIONS = {
    "Data": "images annotations threshold strict max_pixels",
    "Configuration": "backend backends precision batch device modes engine decode workers max_profiles",
    "Budgets": "p99 cold_start max_memory min_map min_matched max_map_drop max_drop profile",
    "Regressions": "baseline max_slowdown",
    "Traffic and cameras": "traffic rate sent cameras clip fps",
    "Input size": "size sweep resize",
    "Tiles": "tile overlap",
    "Loading the model": "weights trust_pickle",
    "The model's pixels": "bgr pixel_range mean std",
    "The model's outputs": "names head model_output box_format boxes_of iou agnostic nms",
    "The server": "name instances graphs",
    "GPU types and cost": "ray price",
    "How long it takes": "duration idle quick thorough resume timeout",
    "Output": "output form pictures json verbose help",
}
_EXAMPLES = {
    "export": ["wtk export facebook/detr-resnet-50 -o build/detr --images photos/"],
    "build-engine": ["wtk build-engine build/detr --batch 1-16"],
    "compare": [
        "wtk compare facebook/detr-resnet-50 --images photos/",
        "wtk compare build/detr --images photos/ --rate 500 --p99 20ms",
        "wtk compare small.onnx large.onnx --annotations data.yaml --p99 5ms",
    ],
    "report": ["wtk report build/detr -o report.md", "wtk report build/detr --baseline last-week.json"],
    "detect": [
        "wtk detect build/detr photos/ --pictures drawn/",
        "wtk detect build/detr gate=rtsp://gate.example/main --fps 5",
    ],
    "triton": ["wtk triton build/detr -o repository/"],
    "doctor": ["wtk doctor --backends trt"],
    "soak": ["wtk soak build/detr --duration 1h"],
    "pipeline": ["wtk pipeline build/detr --images photos/"],
}
# What other tools call wtk's options. Their spelling is too far off for a guess.
_FOREIGN_OPTIONS = {
    "--imgsz": "--size",
    "--img-size": "--size",
    "--conf": "--threshold",
    "--half": "--precision",
    "--fp16": "--precision",
    "--int8": "--precision",
    "--data": "--annotations",
    "--labels": "--names",
    "--source": "--images",
    "--shapes": "--batch",
    "--optShapes": "--batch",
    "--loadEngine": "--engine",
}


class Commands(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        longer = [name for name in self.commands if name.startswith(f"{args[0]}-")]
        if longer:
            ctx.fail(f"No such command {args[0]!r}. Did you mean {longer[0]!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for heading, names in _COMMANDS.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(name, self.commands[name].get_short_help_str(limit=100)) for name in names.split()]
                )


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {flag for each in self.params for flag in each.opts}
        for flag in (word.partition("=")[0] for word in args):
            if _FOREIGN_OPTIONS.get(flag) in own:
                ctx.fail(f"No such option: {flag}. Use {_FOREIGN_OPTIONS[flag]}.")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for line in _EXAMPLES[str(self.name)]:
                formatter.write(f"  {line}\n")
        *own, help_option = self.get_params(ctx)
        params = {each.name: each for each in own} | {"help": help_option}
        arguments = [each for each in params.values() if each.param_type_name == "argument"]
        sections = {"Arguments": [(each.metavar, getattr(each, "help", None) or "") for each in arguments]}
        for heading, names in _OPTIONS.items():
            records = [params[name].get_help_record(ctx) for name in names.split() if name in params]
            sections[heading] = list(filter(None, records))
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each for each in self.params if each.param_type_name == "argument")
        return [*(str(each.metavar) for each in arguments), "[OPTIONS]"]
