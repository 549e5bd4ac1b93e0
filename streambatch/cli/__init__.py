"""The `streambatch` command. Each subcommand is the click command of the same name in its own module."""

import os
from importlib import import_module
from typing import Any

import click

from streambatch.cli.common import printable

_COMMANDS = ("write", "index", "info", "plan", "verify")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name) if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        """Report every failure on one line."""
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            command = (error.ctx or ctx).command_path
            raise click.UsageError(_one_line(f"{error.format_message()} See '{command} --help'.")) from None
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            if os.environ.get("STREAMBATCH_TRACEBACK"):
                raise
            expected = isinstance(error, ValueError | TypeError | OSError | ImportError)
            raise click.ClickException(_one_line(str(error) if expected else repr(error))) from None


def _one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="streambatch")
def main() -> None:
    """Write, index, inspect and check datasets. Set STREAMBATCH_TRACEBACK=1 to see where an error came from."""
