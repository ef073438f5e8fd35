"""The benchmark command."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import manual, results

ROOT = Path(__file__).parent.parent
PATH_OPTIONS = ("data", "table", "release")


def run_topics(arguments: argparse.Namespace, extra: list[str]) -> int:
    """Run one process per topic, so that one library's idle threads and memory do not slow the next."""
    options = ["--results", arguments.results.resolve(), *extra] + ["--full"] * arguments.full
    for name in PATH_OPTIONS:
        if path := getattr(arguments, name):
            options += [f"--{name}", path.resolve()]
    topics = arguments.topics or sorted(path.stem.removeprefix("test_") for path in ROOT.glob("bench/test_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "--benchmark-quiet"]
    exit_codes = [subprocess.call([*command, f"bench/test_{topic}.py", *options], cwd=ROOT) for topic in topics]
    return int(any(code not in (0, 5) for code in exit_codes))


def build_commit(commit: str, directory: Path) -> None:
    subprocess.check_call(["git", "clone", "--quiet", ROOT, directory])
    revision = subprocess.check_output(["git", "rev-parse", commit], cwd=ROOT, text=True).strip()
    subprocess.check_call(["git", "checkout", "--quiet", revision], cwd=directory)
    subprocess.check_call([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=directory)


def measure_commit(commit: str, forwarded: list[str], directory: Path) -> Path:
    """Build a commit in a directory of its own, and run its benchmarks there."""
    build_commit(commit, directory)
    command = [sys.executable, "-m", "bench", "--results", str(directory / "measured.json"), *forwarded]
    subprocess.check_call(command, cwd=directory, env=os.environ | {"PYTHONPATH": str(directory)})
    return directory / "measured.json"


def compare_results(arguments: argparse.Namespace, extra: list[str]) -> int:
    forwarded = [*arguments.topics, *extra] + ["--full"] * arguments.full
    forwarded += [f"--{name}={path.resolve()}" for name in PATH_OPTIONS if (path := getattr(arguments, name))]
    with tempfile.TemporaryDirectory() as temporary_directory:
        old, new = (
            results.read_results(
                Path(side)
                if side.endswith(".json")
                else measure_commit(side, forwarded, Path(temporary_directory, str(k)))
            )
            for k, side in enumerate(arguments.compare)
        )
    for title, table in new["tables"].items():
        if title in old["tables"]:
            rows = results.diff_rows(old["tables"][title]["rows"], table["rows"])
            print(f"\n{title}\n\n{results.format_markdown(rows)}")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench", description="Run the benchmarks. Other options go to pytest.")
    parser.add_argument("topics", nargs="*", help="such as epoch or fill, for bench/test_TOPIC.py; by default all")
    parser.add_argument("--full", action="store_true", help="the full sizes, not the quick ones")
    parser.add_argument("--data", type=Path, help="a directory with the public sensors/*.npz and simulators/*.npz")
    parser.add_argument("--table", type=Path, help="your own sensor table, for the topic 'own'")
    parser.add_argument("--release", type=Path, help="the built release, for that topic; default: build/release")
    parser.add_argument("--results", type=Path, default=Path("build/results.json"), help="default: %(default)s")
    parser.add_argument("--compare", nargs=2, metavar=("OLD", "NEW"), help="two commits, or two results files")
    parser.add_argument("--docs", action="store_true", help="only write the benchmark pages and the README's figures")
    arguments, extra = parser.parse_known_args()
    if arguments.docs:
        manual.write_docs(results.read_results(ROOT / "bench/results.json"), ROOT)
        return 0
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    return (compare_results if arguments.compare else run_topics)(arguments, extra)


if __name__ == "__main__":
    sys.exit(main())
