"""Prints the runbook as one page, with the two pages that it sends readers to.

python -m tools.runbook > ddpwatch/alerting/runbook.html
"""

import re
from pathlib import Path

from markdown_it import MarkdownIt

DOCS = Path(__file__).parents[1] / "docs"
PAGES = ("runbook", "causes", "warnings")
HEAD = """<!doctype html>
<!-- Made from docs/ by `python -m tools.runbook`. -->
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>ddpwatch runbook</title>
<style>
:root { color-scheme: light dark; }
body { max-width: 50rem; margin: auto; padding: 1rem; font: 16px/1.5 system-ui, sans-serif; }
table, pre { display: block; overflow-x: auto; border-collapse: collapse; }
th, td { padding: .3rem .6rem; border: 1px solid #8888; text-align: left; vertical-align: top; }
</style>
"""


def _html(name: str) -> str:
    """The runbook's headings keep their anchors, and the other pages' get a prefix."""

    def anchor(page: str, heading: str) -> str:
        return heading if page == PAGES[0] and heading else f"{page}-{heading or page}"

    def link(match: re.Match[str]) -> str:
        page, text = match["page"] or name, match["text"]
        if page in PAGES:
            return f'<a href="#{anchor(page, match["heading"] or "")}">{text}</a>'
        return f"{text} (in ddpwatch's docs/{page}.md)"

    def heading(match: re.Match[str]) -> str:
        words = re.sub(r"<.*?>|&\w+;|[^\w\- ]", "", match[2]).lower().replace(" ", "-")
        return f'<h{match[1]} id="{anchor(name, "" if match[1] == "1" else words)}">{match[2]}'

    html: str = MarkdownIt("js-default").render((DOCS / f"{name}.md").read_text(encoding="utf-8"))
    target = r"(?:(?P<page>[\w-]+)\.md)?(?:#(?P<heading>[\w-]+))?"
    html = re.sub(f'<a href="{target}">(?P<text>.*?)</a>', link, html, flags=re.S)
    return re.sub(r"<h(\d)>(.*)(?=</h)", heading, html)


def page() -> str:
    return HEAD + "".join(map(_html, PAGES)) + "</html>\n"


if __name__ == "__main__":
    print(page(), end="")
