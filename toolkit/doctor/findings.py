"""A machine's problems, from its facts and trials alone."""

import re
from collections.abc import Iterator, Sequence

from toolkit.doctor.schema import Checkup, FirstInference
from toolkit.records.formatting import counted, number, phases
from toolkit.records.schema import Finding, FindingKind

SLOW_PHASE_S = 15
COMPILED_MB = 5
SMALL_CACHE_MB = 256
_RTX_GPUS = {"7.5", "8.6", "8.9", "12.0", "12.1"}

Findings = Iterator[Finding]


def assess(checkup: Checkup) -> Checkup:
    problems = [
        finding
        for check in (_driver, _wheels, _cuda_versions, _kernels, _cache, _failures)
        for finding in check(checkup)
    ]
    advice = [*_tensorrt(checkup), *_fp16(checkup), *_slow_starts(checkup), *_copier(checkup)]
    ran = [trial for trial in checkup.trials if trial.status == "ok"]
    where = "the GPU" if any(trial.device == "cuda" for trial in ran) else "the CPU"
    summary = "Stopped early. " * (not checkup.complete)
    summary += f"{counted(len(problems), 'problem')} to fix" if problems else "No problem found"
    summary += f", and {counted(len(advice), 'thing')} to know. " if advice else ". "
    summary += f"Ran on {where}: {', '.join(trial.backend for trial in ran)}." if ran else "No backend ran."
    passed = bool(ran) and not problems
    return checkup.model_copy(update={"findings": (*problems, *advice), "summary": summary, "passed": passed})


def _finding(kind: FindingKind, title: str, evidence: Sequence[str], remedy: str, cause: str = "") -> Finding:
    return Finding(kind=kind, title=title, evidence=evidence, remedy=remedy, cause=cause)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version)[:2]))


def _driver(checkup: Checkup) -> Findings:
    why = checkup.no_gpu or ""
    if problem := checkup.old_gpu or checkup.old_driver:
        cause, remedy = problem.split(". ", 1)
        yield _finding(
            "driver", f"The {'GPU' if checkup.old_gpu else 'driver'} is too old", [f"{cause}."], remedy
        )
    elif why and (checkup.gpus or "does not start" in why):
        evidence = [f"CUDA says that {why}.", *(f"The driver lists {name}." for name in checkup.gpus[:1])]
        remedy = "Install a driver for CUDA 13 (580 or later), and restart the machine after changing it."
        if (visible := checkup.variables.get("CUDA_VISIBLE_DEVICES")) is not None:
            evidence.append(f"CUDA_VISIBLE_DEVICES is {visible!r}.")
            remedy = "Unset CUDA_VISIBLE_DEVICES, or set it to a GPU that nvidia-smi -L lists."
        elif "cuda-bindings" in why:
            remedy = "pip install cuda-bindings"
        yield _finding("driver", "CUDA cannot use the GPU", evidence, remedy)


def _wheels(checkup: Checkup) -> Findings:
    have = checkup.environment.versions
    for names, wanted in (
        (("onnxruntime", "onnxruntime-gpu"), "onnxruntime-gpu"),
        (("nvidia-cudnn-cu12", "nvidia-cudnn-cu13"), "nvidia-cudnn-cu13"),
    ):
        if all(name in have for name in names):
            both = " and ".join(f"{name} {have[name]}" for name in names)
            yield _finding(
                "wheels",
                f"Both {' and '.join(names)} are installed",
                [f"{both} have the same files, so one hides the other."],
                f"pip uninstall -y {' '.join(names)} && pip install {wanted}",
            )
    for trial in checkup.trials:
        hidden = trial.backend == "ort" and {"onnxruntime", "onnxruntime-gpu"} <= have.keys()
        if (
            trial.device == "cuda"
            and trial.backend != "trt"
            and trial.version
            and not trial.cuda
            and not hidden
        ):
            remedy = "pip uninstall -y onnxruntime && pip install onnxruntime-gpu"
            yield _finding(
                "wheels",
                f"{trial.library} is built for the CPU alone",
                [f"{trial.library} {trial.version} has no CUDA, and this machine has a GPU."],
                remedy
                if trial.backend == "ort"
                else "Install a CUDA build: pip install --force-reinstall torch",
            )


def _cuda_versions(checkup: Checkup) -> Findings:
    gpu = checkup.environment.gpu
    built = {f"{trial.library} {trial.version}": trial.cuda for trial in checkup.trials if trial.cuda}
    said = {name: f"{name} is built for CUDA {cuda}." for name, cuda in built.items()}
    if (
        gpu
        and not (checkup.old_gpu or checkup.old_driver)
        and (ahead := [name for name, cuda in built.items() if _numbers(cuda)[0] > _numbers(gpu.cuda)[0]])
    ):
        yield _finding(
            "cuda-versions",
            "The driver is too old for the libraries",
            [
                f"Driver {checkup.environment.driver} goes up to CUDA {gpu.cuda}.",
                *map(said.__getitem__, ahead),
            ],
            f"Upgrade the driver, or install those libraries' builds for CUDA {_numbers(gpu.cuda)[0]}.",
        )
    if len(majors := {_numbers(cuda)[0] for cuda in built.values()}) > 1:
        yield _finding(
            "cuda-versions",
            "The libraries need different CUDA major versions",
            list(said.values()),
            f"Install the CUDA {max(majors)} build of each, in a new environment.",
            "In one process, the second to load is likely to get the first one's cuDNN, or to fail.",
        )


def _built_for(trial: FirstInference, prefix: str) -> list[tuple[int, int]]:
    numbers = (re.fullmatch(rf"{prefix}_([0-9]+)[a-z]?", name) for name in trial.architectures)
    return [divmod(int(found[1]), 10) for found in numbers if found]


def _kernels(checkup: Checkup) -> Findings:
    gpu = checkup.environment.gpu
    if gpu is None:
        return
    for trial in checkup.trials:
        own, evidence, can_compile = _numbers(gpu.compute_capability), [], True
        # A kernel runs on later GPUs of its own generation, and on no others.
        if trial.architectures and not any(
            own[0] == each[0] and each <= own for each in _built_for(trial, "sm")
        ):
            evidence.append(f"It has {', '.join(trial.architectures)}; {gpu.name} is sm_{own[0]}{own[1]}.")
            can_compile = any(each <= own for each in _built_for(trial, "compute"))
        # TensorRT-RTX and cuDNN compile a little by design, and quickly.
        if trial.backend != "trt" and trial.compiled_mb >= COMPILED_MB and not _forcing_jit(checkup):
            evidence.append(
                f"The driver compiled {trial.compiled_mb:,.0f} MB into its cache during the trial."
            )
        if evidence:
            if trial.cold:
                evidence.append(f"The first result took {number(trial.cold.ready_s)} s.")
            effect = "the driver compiles them at start" if can_compile else "it cannot run there"
            yield _finding(
                "kernels",
                f"{trial.library} has no kernels for this GPU, so {effect}",
                evidence,
                f"Install a build of {trial.library} for compute capability {gpu.compute_capability}."
                + " Until then, keep the CUDA cache on a lasting disk." * can_compile,
            )


def _forcing_jit(checkup: Checkup) -> list[str]:
    return [name for name in ("CUDA_FORCE_PTX_JIT", "CUDA_FORCE_JIT") if checkup.variables.get(name) == "1"]


def _cache(checkup: Checkup) -> Findings:
    cache, variables = checkup.cache, checkup.variables
    again = "Whatever the driver has to compile, it compiles again at every start."
    if names := _forcing_jit(checkup):
        title = "The driver is told to ignore ready-made kernels"
        yield _finding("kernels", title, [f"{names[0]} is 1."], f"Unset {' and '.join(names)}.")
    if variables.get("CUDA_CACHE_DISABLE", "0").strip() not in ("", "0"):
        evidence = [f"CUDA_CACHE_DISABLE is {variables['CUDA_CACHE_DISABLE']}.", again]
        yield _finding("cuda-cache", "The CUDA cache is disabled", evidence, "Unset CUDA_CACHE_DISABLE.")
    elif not cache.writable:
        evidence = [f"This user cannot make files in {cache.path}.", again]
        remedy = "Set CUDA_CACHE_PATH to a writable folder; in a container, one on a volume."
        yield _finding("cuda-cache", "The CUDA cache is not writable", evidence, remedy)
    elif (limit := variables.get("CUDA_CACHE_MAXSIZE", "")).isdecimal():
        limit_mb = int(limit) / 2**20
        if limit_mb < SMALL_CACHE_MB or cache.used_mb > 0.95 * limit_mb:
            evidence = [f"CUDA_CACHE_MAXSIZE allows {limit_mb:,.0f} MB, and it holds {cache.used_mb:,.0f}."]
            remedy = "Set CUDA_CACHE_MAXSIZE=4294967296, the most that the driver takes."
            yield _finding("cuda-cache", "The CUDA cache is too small", evidence, remedy)


def _failures(checkup: Checkup) -> Findings:
    for trial in checkup.trials:
        if trial.status == "failed":
            remedy = (
                "Fix the other findings first. If it still fails, reinstall it; --verbose shows its output."
            )
            yield _finding(
                "failed",
                f"{trial.library or trial.backend} cannot run a tiny network",
                [str(trial.reason)],
                remedy,
            )


def _tensorrt(checkup: Checkup) -> Findings:
    gpu = checkup.environment.gpu
    trial = next((trial for trial in checkup.trials if trial.backend == "trt" and trial.version), None)
    if not (gpu and trial):
        return
    too_old, is_rtx = _numbers(gpu.compute_capability) < (7, 5), trial.library == "tensorrt-rtx"
    if too_old or (is_rtx and gpu.compute_capability not in _RTX_GPUS):
        covers = "7.5, 8.6, 8.9 and 12" if is_rtx else "7.5 and up"
        evidence = [f"It supports compute capability {covers}; {gpu.name} has {gpu.compute_capability}."]
        evidence += ["The trial ran all the same."] * (trial.status == "ok")
        remedy = "Deploy with pip install tensorrt. TensorRT-RTX runs on Hopper only up to 1.6."
        title = f"{trial.library} {trial.version} does not support this GPU"
        yield _finding(
            "tensorrt-support", title, evidence, "Use the ort or torch backend." if too_old else remedy
        )


def _fp16(checkup: Checkup) -> Findings:
    gpu, evidence = checkup.environment.gpu, []
    if gpu is None:
        return
    if gpu.compute_capability == "6.1" or _numbers(gpu.compute_capability) < (5, 3):
        evidence.append(f"GPUs of compute capability {gpu.compute_capability} have no fast FP16 arithmetic.")
    elif "GTX 16" in gpu.name:
        evidence.append(f"{gpu.name} has no tensor cores.")
    for trial in checkup.trials:
        if trial.fp16_speedup is not None and (evidence or trial.fp16_speedup < 1.1):
            evidence.append(f"A large matrix product ran {trial.fp16_speedup:.2f} times as fast as in FP32.")
    if evidence:
        remedy = "Deploy --precision fp32, unless wtk compare shows a gain."
        yield _finding("fp16", "FP16 is slow on this GPU", evidence, remedy)


def _slow_starts(checkup: Checkup) -> Findings:
    for trial in checkup.trials:
        name, seconds = max(phases(trial.cold).items(), key=lambda item: item[1]) if trial.cold else ("", 0)
        if seconds > SLOW_PHASE_S and trial.compiled_mb < COMPILED_MB:
            cause, remedy = {
                "imports": (
                    "a slow disk, or no compiled .pyc files",
                    "Install on a local disk, and run compileall.",
                ),
                "CUDA": (
                    "the driver starts afresh for each process",
                    "Turn on the driver's persistence mode.",
                ),
            }.get(
                name,
                ("the driver compiled kernels, or the disk is slow", "Run this again: a cache may fix it."),
            )
            evidence = [f"The {name} phase took {number(seconds)} s for a tiny network."]
            yield _finding(
                "cold-start", f"{trial.library} starts slowly", evidence, remedy, f"Likely {cause}."
            )


def _copier(checkup: Checkup) -> Findings:
    if checkup.environment.gpu and checkup.environment.system.startswith("Linux") and not checkup.has_copier:
        yield _finding(
            "wheels",
            "Batches of over 1 MB upload slower than they could",
            ["wtk's compiled copier is missing or does not load, so the driver copies them on one thread."],
            "Install wtk again where cc, a C compiler, is on the PATH, or from a wheel that was built there.",
        )
