"""Rewrites the generated parts of the manual: `python -m docs.tools.generate`.

Those are the pages of keys and of the API, and whatever stands between `<!-- table: NAME -->` and
`<!-- end -->`. A test keeps them current.
"""

import re
from pathlib import Path

from docs.tools import api, commands, keys, results

ROOT = Path(__file__).parents[2]
MARKED = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def pages():
    """Each page's path, with the text that it should have."""
    tables = results.TABLES | commands.TABLES
    found = {
        path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    }
    for name, module in {"keys": keys, "api": api}.items():
        # Links in docstrings start from the top of the manual.
        text = re.sub(r"\]\((?=[\w/-]+\.md)", "](../", module.page())
        found[ROOT / "docs" / "reference" / f"{name}.md"] = text
    return {
        path: MARKED.sub(lambda mark: f"{mark[1]}\n{tables[mark[2]]()}\n{mark[3]}", text)
        for path, text in found.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
