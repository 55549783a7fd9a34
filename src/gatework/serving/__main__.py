"""Serve an exported model: read one JSON request per line of stdin, and write one JSON response per line.

A request that fails gets the response {"error": MESSAGE}, and the exit status is then 2.
"""

import argparse
import json
import sys
from collections.abc import Sequence

from gatework.errors import GateworkError
from gatework.serving import Served


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m gatework.serving", description=__doc__)
    parser.add_argument("model", help="the file that `gatework export` wrote, such as model.onnx")
    parser.add_argument("--stream", action="store_true", help="each line continues the previous one")
    arguments = parser.parse_args(argv)
    try:
        served, state, status = Served(arguments.model), None, 0
        if arguments.stream:
            served.check_streaming()
    except GateworkError as error:
        parser.exit(2, f"Error: {error}\n")
    for line in filter(bytes.strip, sys.stdin.buffer):
        try:
            if arguments.stream:
                response, state = served.stream(json.loads(line), state)
            else:
                (response,) = served([json.loads(line)])
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            response, status = {"error": f"The line is not JSON in UTF-8: {error}."}, 2
        except GateworkError as error:
            response, status = {"error": str(error)}, 2
        print(json.dumps(response), flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
