"""Sphinx's settings for `make docs`.

The pages are plain Markdown, so that they read as well on a git host. What only the site needs is added here: the menu,
a page for each linked Python file, and the API reference.
"""

import inspect
import re
import shutil
from pathlib import Path

import cove_lightning

ROOT = Path(__file__).resolve().parents[1]
REFERENCE = ROOT / "docs" / "reference"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
LINKED_PYTHON = {
    (page.parent / link).resolve().relative_to(ROOT).as_posix()
    for page in PAGES
    for link in re.findall(r"\]\(([\w./-]+\.py)\)", page.read_text(encoding="utf-8"))
}

project = "cove-lightning"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
source_suffix = {".md": "markdown", ".py": "markdown", ".rst": "restructuredtext"}
include_patterns = ["*.md", "docs/*.md", "docs/reference/*.rst", *LINKED_PYTHON]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 6

default_role = "literal"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
napoleon_custom_sections = [("Attributes", "params_style")]
python_maximum_signature_line_length = 80
python_use_unqualified_type_names = True
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False


def reference_page(name):
    """Return the page of a public name. A class's page leaves out what it inherits from other libraries."""
    value = getattr(cove_lightning, name)
    title = f"{name}\n{'=' * len(name)}\n\n"
    if not inspect.isclass(value):
        return f"{title}.. autofunction:: cove_lightning.{name}\n"
    foreign = ", ".join(base.__name__ for base in value.__mro__ if not base.__module__.startswith("cove_lightning"))
    return f"{title}.. autoclass:: cove_lightning.{name}\n   :members:\n   :inherited-members: {foreign}\n"


def write_reference(app):
    shutil.rmtree(REFERENCE, ignore_errors=True)
    REFERENCE.mkdir()
    for name in cove_lightning.__all__:
        (REFERENCE / f"{name}.rst").write_text(reference_page(name))


def allow_plurals(app, what, name, value, options, lines):
    """Let a letter follow a closing backtick, as in `Report`s, which reStructuredText would not."""
    text = re.sub(r"(`[^`]+`)(\w*)", lambda found: "\\ ".join(filter(None, found.groups())), "\n".join(lines))
    lines[:] = text.split("\n") if lines else []


def skip_tuple_fields(app, what, name, value, skip, options):
    """Leave out the fields of a named tuple, whose docstrings say only "Alias for field number 0"."""
    return skip or (inspect.isdatadescriptor(value) and not isinstance(value, property))


def toctree(entries, caption=""):
    return "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}" if caption else "", *entries, "```", ""])


def menu(readme):
    """Return a section of the menu for each row of the README's table of pages."""
    table = readme.partition("\n## The manual\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (.+?) \| (\[.+) \|$", table, re.MULTILINE)
    return "".join(toctree(re.findall(r"\(([\w/-]+)\.md\)", links), caption) for caption, links in rows)


def link_to_reference(page):
    """Turn each public name in backticks into a link, and list the reference's pages in the menu."""
    names = sorted(cove_lightning.__all__, key=str.lower)
    linked = re.sub(rf"`({'|'.join(names)})`", r"[`\1`](reference/\1.rst)", page)
    return linked + toctree(f"reference/{name}" for name in names)


def adapt_page(app, name, source):
    if name == root_doc:
        source[0] += menu(source[0])
    elif name == "docs/api":
        source[0] = link_to_reference(source[0])
    elif f"{name}.py" in LINKED_PYTHON:
        source[0] = f"---\norphan: true\n---\n# {name}.py\n\n````python\n{source[0]}````\n"


def write_front_page(app, error):
    if error is None:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.connect("builder-inited", write_reference)
    app.connect("autodoc-process-docstring", allow_plurals)
    app.connect("autodoc-skip-member", skip_tuple_fields)
    app.connect("source-read", adapt_page)
    app.connect("build-finished", write_front_page)
