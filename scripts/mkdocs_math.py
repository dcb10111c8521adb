"""A MkDocs hook that turns formulas into MathML, so that the site needs no script or network."""

import html
import re

from latex2mathml.converter import convert

# The arithmatex extension's output for $...$ and $$...$$.
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_page_content(content: str, **_: object) -> str:
    return FORMULA.sub(convert_to_mathml, content)


def convert_to_mathml(formula: re.Match[str]) -> str:
    display = "block" if formula[1] == "div" else "inline"
    mathml = convert(html.unescape(formula[2]).strip(), display=display)
    # TeX inserts a thin space around a function name, and the converter does not.
    return mathml.replace("<mi>ln</mi>", '<mo lspace="0.17em" rspace="0.17em">ln</mo>')
