"""The manual is checked against the programs.

Blocks fenced as "sh tested" or "python tested" are run, in the order of their page, in one folder.
A "text tested" block quotes what the block before it printed, with "..." for lines left out.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("models/**/*.md")])
COMMANDS = [
    "koilac",
    "koilac inspect",
    "koilac fit",
    "koilac verify",
    "koilac export",
    "koila doctor",
    "koila run",
    "koila train",
]
OPTION = re.compile(r"(?<![\w-])--[a-z][a-z-]*")


def examples(page):
    return re.findall(r"^```(sh|python|text) tested\n(.*?)^```", page.read_text(), re.M | re.S)


def options_of(shell, command):
    return set(OPTION.findall(shell.run(f"{command} --help")))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_the_examples_run(shell, page):
    printed = ""
    for language, code in examples(page):
        if language == "text":
            for quotation in code.split("...\n"):
                assert quotation in printed
        else:
            (shell / "example").write_text(code)
            interpreter = "bash -euo pipefail" if language == "sh" else "python"
            printed = shell.run(f"{interpreter} example")


def test_every_option_is_in_the_manual(shell):
    manual = "".join(
        (ROOT / "docs" / name).read_text() for name in ("command-line.md", "training.md")
    )
    for command in COMMANDS:
        assert options_of(shell, command) - set(OPTION.findall(manual)) == set(), command


def test_every_command_in_the_manual_has_the_options_it_is_given(shell):
    """This covers the examples too that need a model of the reader's own."""
    known = {command: options_of(shell, command) for command in COMMANDS}
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        for line in re.findall(r"(?:^|`|bin/)(koilac? [^\n`|#;&]*)", text, re.M):
            command = max((c for c in COMMANDS if line.startswith(c)), key=len, default="koila run")
            assert set(OPTION.findall(line)) <= known[command] | {"--version"}, (
                f"{page.name}: {line}"
            )


def anchors_of(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {path}#{anchor}"


def test_the_source_files_that_the_manual_names_exist():
    for page in PAGES:
        folders = "cmake|compiler|models|passes|runtime|scripts|tests|tools"
        for path in re.findall(rf"(?<![\w/.])(?:{folders})/[\w/.-]*\w", page.read_text()):
            assert (ROOT / path).exists(), f"{page.name}: {path}"
