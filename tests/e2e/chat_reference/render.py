"""Renders chat templates with Jinja2 as `transformers` sets it up.

Reads a JSON list of [template, variables] from stdin, and prints a list with each text, or null where it fails.
"""

import datetime
import json
import sys
from typing import Any

from transformers.utils.chat_template_utils import _compile_jinja_template

# lim-imatrix gives templates this date on any day.
TODAY = datetime.date(2026, 1, 1)


def render(template: str, variables: dict[str, Any]) -> str | None:
    try:
        compiled = _compile_jinja_template(template)
        return str(compiled.render(**variables, strftime_now=TODAY.strftime))
    except Exception as error:  # noqa: BLE001
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return None


json.dump(
    [render(template, variables) for template, variables in json.load(sys.stdin)],
    sys.stdout,
)
