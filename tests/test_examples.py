"""Runs the examples in the README and the manual, for `make docs`."""

import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from tests.cli.conftest import command  # noqa: F401
from tests.tasks.classification.examples import long_table, reviews, slopes
from tests.tasks.forecasting.examples import make_frame, make_noisy_weekly
from tests.tasks.seq2seq.examples import draw_shapes, make_reversals
from tests.tasks.tagging.examples import sentences

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
# These lines are patterns, or need a download.
NOT_RUN = re.compile(r"\b(DIR|FILE)\b|--encoder")
# These pages write their own data. The others get small files of the names that they use.
TUTORIALS = ("quickstart.md", "planning.md")
# The commands that a page assumes have been run.
BEFORE = {"deploying.md": "gatework classify reviews.csv"}


def write_files():
    table = reviews(90).set_axis(["body", "stars"], axis=1)
    conllu = "".join(
        "".join(f"{n}\t{word}\t_\t{tag[-3:]}" + "\t_" * 6 + "\n" for n, (word, tag) in enumerate(own, 1))
        + "\n"
        for own in sentences(60)
    )
    stores = pd.concat(
        make_frame(make_noisy_weekly(134, store), region=f"r{store // 2}", store=store, in_stock=1)
        for store in range(4)
    )
    stores["promo"] = stores.index % 5 // 4
    texts = {
        "stores.csv": stores[stores.index < 120].to_csv(index=False),
        "plan.csv other-plan.csv": stores[stores.index >= 120][["date", "store", "promo"]].to_csv(
            index=False
        ),
        "sales.csv shop.csv newer.csv": make_frame(make_noisy_weekly(120)).to_csv(index=False),
        "airline-passengers.csv": make_frame(make_noisy_weekly(120), step="MS").to_csv(index=False),
        "reviews.csv new.csv labelled.csv held-out.csv": table.to_csv(index=False),
        "sensors.csv": long_table(*slopes(60)).rename(columns={"label": "fault"}).to_csv(index=False),
        "train.conllu test.conllu": conllu,
        "book.txt other.txt sentences.txt": "\n".join(table.body),
        "pairs.tsv held-out.tsv": make_reversals(60).to_csv(sep="\t", index=False, header=False),
        "captions.csv": draw_shapes(Path("photos"), 40).to_csv(index=False),
    }
    for names, text in texts.items():
        for name in names.split():
            Path(name).write_text(text, encoding="utf-8")
    shutil.make_archive("photos", "zip", "photos")
    shutil.copy("photos/0.png", "dog.png")
    shutil.copy("photos/1.png", "cat.jpg")
    values = make_noisy_weekly(120)
    return {
        "frame": make_frame(values),
        "values": values,
        "many_series": [values, values + 1],
        "texts": table.body.tolist(),
        "labels": table.stars.tolist(),
        "model": torch.nn.Sequential(torch.nn.GRU(2, 3)),
    }


def run_commands(command, text):  # noqa: F811
    """Run each `gatework` line of `text`, and return the standard output of the last one."""
    pattern, output = r'^(?:echo "(.*)" \| )?gatework ([^>\n]*)', ""
    for stdin, line in re.findall(pattern, text.replace("\\\n", ""), re.MULTILINE):
        if not NOT_RUN.search(line):
            status, output, errors = command(*shlex.split(line, comments=True), stdin=stdin)
            assert status == 0, f"gatework {line}\n{errors}"
    return output


@pytest.mark.docs
@pytest.mark.parametrize("page", TUTORIALS)
def test_tutorials_run_as_written(page, command):  # noqa: F811
    names = {}
    for language, code, claim in re.findall(r"```(\w+)\n(.*?)```\n*(It [^\n]*)?", PAGES[page], re.DOTALL):
        if language == "python":
            exec(code, names)
        else:
            output = run_commands(command, code)
            # A sentence that starts with "It" after a block quotes its output.
            assert all(expected in output for expected in re.findall("`(.*?)`", claim)), output


@pytest.mark.docs
@pytest.mark.parametrize(
    "page",
    [
        name
        for name, text in PAGES.items()
        if name not in TUTORIALS and re.search("\ngatework |```python", text)
    ],
)
def test_the_examples_run(page, command):  # noqa: F811
    names, text = write_files(), f"{BEFORE.get(page, '')}\n{PAGES[page]}"
    if page == "README.md":
        # A training command that a task's page repeats is run there. Only `classify` has a dependent line.
        manual = "".join(other_text for name, other_text in PAGES.items() if name != page)
        text = "\n".join(line for line in text.splitlines() if "classify" in line or line not in manual)
    run_commands(command, text)
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)), names)
