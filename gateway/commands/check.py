"""`warmgate check`."""

import argparse

from gateway import config

add_arguments = config.add_arguments


def main(args: argparse.Namespace) -> int:
    settings = config.load(args)
    import uvloop  # with all below, more than --help or a bad setting should wait for

    from gateway.checkup.report import check_all

    return 0 if uvloop.run(check_all(settings)) else 1
