"""Building HTML and SVG so that a string is always text: only an element can hold markup."""

from html import escape

from normfuse.report.wording import printable


class Markup(str):
    """Markup that is safe as it stands."""


def element(tag: str, *children: str, **attributes: object) -> Markup:
    """Build an element, escaping its text.

    Attributes take underscores for hyphens, and `class_` for `class`.
    """
    spelled = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{escape(printable(str(value)))}"'
        for name, value in attributes.items()
    )
    content = "".join(child if isinstance(child, Markup) else escape(printable(child)) for child in children)
    return Markup(f"<{tag}{spelled}>{content}</{tag}>")
