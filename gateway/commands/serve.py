"""`warmgate serve`."""

import argparse

from gateway import config

add_arguments = config.add_arguments


def main(args: argparse.Namespace) -> int:
    settings = config.load(args)
    from gateway.process import run  # the whole server, which --help and a bad setting need not wait for

    run(settings, lambda: config.load(args), config.config_path(args))
    return 0
