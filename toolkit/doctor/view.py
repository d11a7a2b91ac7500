"""A checkup's tables."""

from toolkit.doctor.schema import Checkup
from toolkit.records.formatting import NONE, machine_facts, number, phases
from toolkit.report.document import Document, Table, of_study


def document(checkup: Checkup) -> Document:
    remarks = [
        f"Skipped {trial.backend}: {trial.reason}" for trial in checkup.trials if trial.status == "skipped"
    ]
    return of_study(
        checkup, "wtk doctor", [_machine(checkup), _libraries(checkup), _trials(checkup)], remarks
    )


def _machine(checkup: Checkup) -> Table:
    facts, cache, gpu = checkup.environment, checkup.cache, checkup.environment.gpu
    rows = {
        "Driver": (facts.driver or "none") + (f", up to CUDA {gpu.cuda}" if gpu else ""),
        "GPU": f"{gpu.name}, compute capability {gpu.compute_capability}, {gpu.memory_mb:,} MB"
        if gpu
        else f"none: {checkup.no_gpu}",
        **({"All GPUs": ", ".join(checkup.gpus)} if len(checkup.gpus) > 1 else {}),
        **{name: machine_facts(facts)[name] for name in ("CPU", "System")},
        "CUDA cache": f"{cache.path}, {cache.used_mb:,.0f} MB",
        **checkup.variables,
    }
    return Table("Machine", ["Part", "State"], list(rows.items()), prose=True)


def _libraries(checkup: Checkup) -> Table:
    return Table("Libraries", ["Name", "Version"], list(checkup.environment.versions.items()), prose=True)


def _trials(checkup: Checkup) -> Table:
    rows = [
        [
            f"{trial.backend} on {trial.device}",
            trial.status,
            trial.cuda or NONE,
            *(map(number, phases(trial.cold).values()) if trial.cold else [NONE] * 5),
            number(trial.cold.ready_s if trial.cold else None),
            number(trial.warm_ms),
        ]
        for trial in checkup.trials
        if trial.status != "skipped"
    ]
    headers = ["Backend", "Result", "For CUDA", "Imports", "CUDA", "Load", "Warm-up", "First", "In all"]
    notes = [
        "Seconds from process start to a checked result; load includes moving the weights to the device."
    ]
    for trial in checkup.trials:
        notes += [f"The engine took {number(trial.build_s)} s to build."] * bool(trial.build_s)
        if trial.fp16_speedup:
            notes.append(
                f"A large matrix product is {trial.fp16_speedup:.1f} times as fast in FP16 as in FP32."
            )
    return Table("A tiny network on each backend", [*headers, "Warm, ms"], rows, " ".join(notes))
