"""Rewrites the generated parts of the manual: `python -m docs.tools.generate`.

Those are the page of keys, and whatever stands between `<!-- table: NAME -->` and
`<!-- end -->`. A test keeps them current.
"""

import re
from pathlib import Path

from docs.tools import commands, keys, results

ROOT = Path(__file__).parents[2]
MARKED = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def pages():
    """Each page's path, with the text that it should have."""
    tables = results.TABLES | commands.TABLES
    found = {
        path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    }
    # Links in docstrings start from the top of the manual.
    found[ROOT / "docs/reference/keys.md"] = re.sub(r"\]\((?=[\w/-]+\.md)", "](../", keys.page())
    return {
        path: MARKED.sub(lambda mark: f"{mark[1]}\n{tables[mark[2]]()}\n{mark[3]}", text)
        for path, text in found.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
