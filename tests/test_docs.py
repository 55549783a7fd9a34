import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_examples_in_the_layers_page_run(capsys):
    page = (ROOT / "docs" / "layers.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["reach"].shape == (2, 50, 3)
    assert f"# {capsys.readouterr().out}" in page


def test_links_lead_to_files():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
