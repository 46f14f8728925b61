import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from nasc_kernels.bench import cli as bench_cli
from nasc_kernels.train import cli as train_cli
from nasc_kernels.train import flags
from nasc_kernels.train.config.presets import resolve
from nasc_kernels.train.data.datasets import canonical
from nasc_kernels.train.predict import cli as predict_cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


MAINS = {
    "nasc-train": train_cli.main,
    "nasc-predict": predict_cli.main,
    "nasc-bench": bench_cli.main,
}
OTHERS = ("python", "pip", "make", "pytest", "torchrun", "bench/refresh.sh")
SLOW = re.compile(r"--dataset \D|^nasc-bench(?!.* --against)")  # These download, or run for long.


def snippets(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), flags=re.M | re.S)


def commands(page):
    """The words of each command, as bash expands them. Bash runs none of them."""
    echoes = (f'{name}() {{ printf "%q " {name} "$@"; echo; }}' for name in (*MAINS, *OTHERS))
    inline = re.findall(r"`(nasc-(?:bench|train) [^`]+)`", page.read_text())
    script = "\n".join(
        ["set -e; PATH=", *echoes, *snippets(page, "sh"), *filter(SLOW.search, inline)]
    )
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)
    return [shlex.split(line) for line in done.stdout.splitlines()]


@pytest.fixture
def beside_the_examples(tmp_path, monkeypatch, by_size):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_quick_commands_run_and_the_others_are_valid(page, beside_the_examples):
    for name, *words in commands(page):
        if name in MAINS and not SLOW.search(" ".join([name, *words])):
            assert MAINS[name](words) == 0, words
        elif name == "nasc-bench":
            assert bench_cli._parse(words).command
        elif name in ("nasc-train", "torchrun"):
            args = flags.parser().parse_args(words[4 * (name == "torchrun") :])
            assert resolve(canonical(args.dataset), flags.given_settings(args))
        elif [name, *words] == ["python", "-m", "nasc_kernels"]:
            subprocess.run([sys.executable, *words], check=True, cwd=ROOT, capture_output=True)
        elif name == "make":
            assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), flags=re.M)
        else:
            assert all((ROOT / word).exists() for word in (name, *words) if "/" in word)


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page, beside_the_examples):
    namespace = {"__name__": "__main__"}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text().lower(), flags=re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], anchor


def test_the_readme_lists_every_page():
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])
