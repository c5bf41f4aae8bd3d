"""The command line: `python -m transformer_engine_rocm COMMAND`."""

import os
import signal
import sys
from collections.abc import Sequence

from ._commands import bench, build_aotriton, check, explain, info, report, run, tune
from ._commands.options import Parser, printable

# Each has `add_arguments(parser)` and `run(arguments) -> exit status`; its docstring is its help.
_COMMANDS = {
    "info": info,
    "explain": explain,
    "bench": bench,
    "tune": tune,
    "check": check,
    "report": report,
    "run": run,
    "build-aotriton": build_aotriton,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m transformer_engine_rocm")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        help_text = command.__doc__
        command.add_arguments(subparsers.add_parser(name, help=help_text, description=help_text))
    words = sys.argv[1:] if argv is None else argv
    if not words:
        parser.exit(2, parser.format_help())
    arguments = parser.parse_args(words)
    subparser = subparsers.choices[arguments.command]
    try:
        status: int = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Or Python would fail once more when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ValueError, OSError) as error:
        subparser.error(_first_line(error))
    except RuntimeError as error:
        subparser.exit(1, f"{subparser.prog}: failed: {printable(_first_line(error))}\n")
    return status


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


if __name__ == "__main__":
    sys.exit(main())
