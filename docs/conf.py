"""The settings of the site that `make docs` builds."""

from docutils import nodes
from sphinx.util.docutils import SphinxDirective
from typer.testing import CliRunner

from feedline.tools.cli import app

project = html_title = "feedline"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = html_show_sphinx = False
myst_heading_anchors = 3
smartquotes = False  # they would bend the strings that docstrings quote
default_role = "literal"  # docstrings mark code as Markdown does
autodoc_typehints = "none"  # `Args:` says what each argument takes
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"


class CommandHelp(SphinxDirective):
    """Shows what `feedline COMMAND --help` prints."""

    required_arguments = 1

    def run(self):
        result = CliRunner().invoke(app, [*self.arguments, "--help"], prog_name="feedline")
        if result.exit_code:
            raise self.error(result.output)
        return [nodes.literal_block(result.output, result.output, language="text")]


def setup(sphinx):
    sphinx.add_directive("command-help", CommandHelp)
