"""The group of commands, whose usage errors quote no credentials."""

from typing import Any

from typer.core import TyperGroup

from hsiclean.errors import redact_urls


class RedactingGroup(TyperGroup):
    """Removes the credentials of URLs from the parser's messages, such as that for an unexpected argument."""

    def invoke(self, context: Any) -> Any:
        try:
            return super().invoke(context)
        except Exception as error:
            # The parser's exception classes are in Click or in a private module, depending on Typer's version.
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = redact_urls(message)
            raise
