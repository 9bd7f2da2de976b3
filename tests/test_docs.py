"""The docs' examples run, and the names and links in them exist."""

import json
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from detlib.cli.parser import parse
from detlib.config import default_config
from detlib.config.files import shipped_configs
from detlib.engine import load_config
from detlib.utils.nested import flatten

from helpers import PT2_SIZES, ROOT, read_json, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_run(page, shapes, checkpoint):
    shutil.copytree(shapes.parent, ".", dirs_exist_ok=True)
    contents = read_json("train.json")
    for row in contents["annotations"]:
        row["length"] = row["bbox"][2]
    Path("train.json").write_text(json.dumps(contents))
    shutil.copytree("train", "val")
    shutil.copy("train.json", "val.json")
    shutil.copytree(checkpoint.parent, "output")
    Image.open("train/0001.png").save("photo.jpg")
    if page.name == "export.md":
        for format, name in (("torchscript", "model.pt"), ("pt2", "model.pt2")):
            options = "--format", format, "--output", name, *PT2_SIZES
            assert run("export", "--ckpt", checkpoint, *options) == 0
    code = [f"import sys; sys.path.insert(0, {str(ROOT)!r})", *blocks(page, "python")]
    Path("example.py").write_text("\n".join(code))
    result = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_names_and_links_exist(page):
    text = page.read_text()
    for line in re.findall(r"^detlib (.*?)(?: +#.*)?$", "".join(blocks(page, "bash")), re.M):
        arguments = parse(line.split())
        load_config(getattr(arguments, "config_file", None), arguments.overrides)
    for name in re.findall(r"`(detlib\.(?!json)[\w.]+)`", text):
        assert pkgutil.resolve_name(name)
    keys = set(re.findall(r"\b(?:MODEL|SOLVER|INPUT|DATASETS|TEST)\.[A-Z_.]*[A-Z]", text))
    known = [*flatten(default_config()), *re.findall(r'add_keys\({"([\w.]+)', text)]
    assert [key for key in keys if not any(f"{k}.".startswith(f"{key}.") for k in known)] == []
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


def test_added_keys_and_shipped_configs_are_listed():
    page = (ROOT / "docs" / "config.md").read_text()
    source = (ROOT / "detlib" / "config" / "defaults.py").read_text()
    names = re.findall(r"^_C\.([A-Z_.]+) = .*# detlib", source, re.M)
    names += [path.name for path in shipped_configs().glob("*.yaml")]
    assert [name for name in names if f"`{name}`" not in page] == []
