"""Test and time minigrad on a GPU, offline and within 8 minutes, and end with a table in Markdown.

    python benchmarks/gpu_report.py [--simulate] [--out FILE]

It needs CuPy, minigrad's `fast` extra, pytest, hypothesis and pillow. With torch and torchvision it gives
ratios and tests the PyTorch bridge, with mpi4py it tests two ranks, and with pytest-xdist it compiles the
tests' kernels on several cores. It exits with 1 if anything fails. A missed speed target is shown, but is no
failure.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # So that a checkout works with nothing installed.

import minigrad  # noqa: E402
from benchmarks.gpu_worker import CASES, RESULT, TRAINING  # noqa: E402

# When each part must have ended, in seconds from the start. One that ends early leaves its time to the next.
TIMING_ENDS, TRAINING_ENDS, BRIDGE_ENDS, TESTS_END = 200, 280, 350, 460
# For a process that was interrupted to say how far it got.
GRACE = 10
OUT_OF_TIME = "out of time"
# What pytest needs to collect the tests.
TEST_MODULES = ["pytest", "hypothesis", "numba", "threadpoolctl", "PIL"]
BRIDGE_TESTS = ["tests/parity/test_wrap.py", "tests/parity/test_bridge_ops.py"]


def run(arguments: list[str], deadline: float) -> tuple[str, str | None]:
    """Python's output with these arguments, and what went wrong if anything did."""
    if deadline <= time.monotonic():
        return "", OUT_OF_TIME
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        environment = {**os.environ, "CUPY_TF32": "0"}
        process = subprocess.Popen(
            [sys.executable, *arguments],
            stdout=log,
            stderr=log,
            cwd=ROOT,
            env=environment,
            start_new_session=True,
        )
        problem = None
        try:
            process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            problem = OUT_OF_TIME
            if os.name == "posix":
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE)
        finally:
            stop(process)
        log.seek(0)
        output = log.read()
    if problem is None and process.returncode:
        lines = [line for line in output.splitlines() if line.strip() and not line.startswith(RESULT)]
        problem = lines[-1][:150] if lines and process.returncode > 0 else f"exit status {process.returncode}"
    return output, problem


def stop(process: "subprocess.Popen[bytes]") -> None:
    if os.name == "posix":
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With pytest's workers.
    process.kill()
    process.wait()


def measure(jobs: list[str], simulate: bool, deadline: float) -> dict[str, dict[str, Any]]:
    """Each job's result or error. After an error, a new worker takes the jobs that are left."""
    results: dict[str, dict[str, Any]] = {}
    while left := jobs[len(results) :]:
        output, problem = run(["-m", "benchmarks.gpu_worker", *left, *["--simulate"] * simulate], deadline)
        done = [json.loads(line[len(RESULT) :]) for line in output.splitlines() if line.startswith(RESULT)]
        results |= zip(left, done)
        if len(done) < len(left):
            print(f"{left[len(done)]} failed:\n{output[-3000:]}", flush=True)
            results[left[len(done)]] = {"error": problem or "no result"}
    return results


def run_tests(simulate: bool, deadline: float) -> dict[str, Any]:
    arguments = ["--device", "sim", "tests/gpu/test_moving.py"] if simulate else ["--device", "cuda"]
    if not importlib.util.find_spec("mpi4py"):
        arguments += ["--ignore", "tests/distributed"]
    if importlib.util.find_spec("xdist"):
        arguments += ["-n", str(min(os.cpu_count() or 1, 2 if simulate else 8))]
    return run_pytest(arguments, deadline)


def run_bridge_tests(simulate: bool, deadline: float) -> dict[str, Any]:
    probe = f"from benchmarks.gpu_worker import import_torch; raise SystemExit(not import_torch({simulate}))"
    if (problem := run(["-c", probe], deadline)[1]) is not None:
        return (
            {"error": problem}
            if problem == OUT_OF_TIME
            else {"text": "not tested, as there is no torch and torchvision with CUDA"}
        )
    # Torch cannot make a tensor on the simulator.
    return run_pytest([*BRIDGE_TESTS, *(["-k", "memory"] if simulate else ["--device", "cuda"])], deadline)


def run_pytest(arguments: list[str], deadline: float) -> dict[str, Any]:
    output, problem = run(
        ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments], deadline
    )
    counts = ", ".join(
        re.findall(r"\d+ (?:passed|failed|errors?|skipped)", output[-300:].strip().rpartition("\n")[2])
    )
    if problem is None:
        return {"text": counts}
    print(output[-6000:], flush=True)
    return {
        "error": f"{OUT_OF_TIME} after {counts or 'no test'}" if problem == OUT_OF_TIME else counts or problem
    }


def failure(result: dict[str, Any]) -> str:
    """An error may hold any characters, and must stay text in its cell."""
    return "FAILED: " + re.sub(r"([\\`*_|<>\[\]&~$])", r"\\\1", result.get("error", "no result"))


def table(timings: dict[str, dict[str, Any]]) -> list[str]:
    lines = [
        "| Work | Ours in ms, NCHW / channels-last | Peer in ms | Peer / ours | Target |",
        "|---|---|---|---|---|",
    ]
    for name, result in timings.items():
        if "error" in result:
            lines.append(f"| {name} | {failure(result)} | | | |")
            continue
        ours, peer, target = result["ours"], result["peer"], result["target"]
        cells = [name, " / ".join(f"{ms:.3f}" for ms in ours), "none", "", ""]
        if peer is not None:
            ratios = [peer / ms for ms in ours]
            cells[2:4] = f"{peer:.3f}", " / ".join(f"{ratio:.2f}" for ratio in ratios)
            if target is not None:
                cells[4] = f"{target}: " + " / ".join(
                    "met" if ratio >= target else "MISSED" for ratio in ratios
                )
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def machine(simulate: bool) -> str:
    if simulate:
        return "SIMULATED at toy sizes, with torch on the CPU. These are not GPU results."
    gpu = minigrad.get_device("cuda")
    name = gpu.xp.cuda.runtime.getDeviceProperties(gpu.id)["name"].decode()
    driver = gpu.xp.cuda.runtime.driverGetVersion()
    versions = [f"driver for CUDA {driver // 1000}.{driver % 1000 // 10}", f"CuPy {gpu.xp.__version__}"]
    versions += [
        f"minigrad {minigrad.__version__}",
        f"Python {platform.python_version()} on {platform.system()}",
    ]
    for peer in ("torch", "torchvision"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{peer} {importlib.metadata.version(peer)}")
    return f"{name}; {', '.join(versions)}. float32, TF32 off, forward and backward but for NMS and Adam."


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--simulate", action="store_true", help="try this script on the simulator, at toy sizes"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the table to this file")
    args = parser.parse_args(argv)
    simulate, started = args.simulate, time.monotonic()
    if args.out and (args.out.is_dir() or not args.out.parent.is_dir()):
        parser.error(f"--out must be a file in a folder that exists, got {args.out}")
    if missing := [name for name in TEST_MODULES if not importlib.util.find_spec(name)]:
        remedy = 'pip install ".[fast]" pytest hypothesis pillow'
        sys.exit(f"error: the tests need {', '.join(missing)}. Run {remedy}")
    slack = 4 if simulate else 1  # The simulator may share its cores with other tests.
    try:
        heading = machine(simulate)
    except RuntimeError as error:
        sys.exit(f"error: {error}")

    print(f"{heading}\nTiming...", flush=True)
    timings = measure(list(CASES), simulate, started + slack * TIMING_ENDS)
    print("Training...", flush=True)
    checks = measure([TRAINING], simulate, started + slack * TRAINING_ENDS)
    print("Testing...", flush=True)
    checks["PyTorch bridge"] = run_bridge_tests(simulate, started + slack * BRIDGE_ENDS)
    checks["tests"] = run_tests(simulate, started + slack * TESTS_END)

    lines = [heading, "", *table(timings), ""]
    lines += [f"- {name}: {result.get('text') or failure(result)}" for name, result in checks.items()]
    report = "\n".join([*lines, f"- took {time.monotonic() - started:.0f} s", ""])
    print(f"\n{report}", end="")
    if args.out:
        args.out.write_text(report, "utf-8")
    return int(any("error" in result for result in (timings | checks).values()))


if __name__ == "__main__":
    sys.exit(main())
