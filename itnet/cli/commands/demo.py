"""``itnet demo``: reproduce one of the two papers on simulated data."""

from argparse import Namespace

lazy from itnet.demo import input_training, rotation


def run_demo(args: Namespace) -> None:
    if args.paper == "rotation":
        rotation.run_demo(args.output, args.full)
    else:
        input_training.run_demo(args.output)
