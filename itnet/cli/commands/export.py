"""``itnet export``: write a model as C source or as an ONNX file."""

from argparse import Namespace

from itnet import runtime
from itnet.cli import console
from itnet.io.paths import attribute_errors_to, check_outputs


def run_export(args: Namespace) -> None:
    if args.output.suffix not in (".c", ".onnx"):
        raise ValueError(f"{args.output}: the output's name must end in .c or .onnx, which selects the format")
    is_c = args.output.suffix == ".c"
    if args.prefix is not None and not is_c:
        raise ValueError("--prefix applies only to C output")
    written = {"output": args.output} | ({"header": args.output.with_suffix(".h")} if is_c else {})
    check_outputs([args.model], written.values())
    model = runtime.load(args.model)
    with attribute_errors_to(args.output):
        if is_c:
            model.export_c(args.output, "model" if args.prefix is None else args.prefix)
        else:
            model.export_onnx(args.output)
    paths = {name: str(path) for name, path in written.items()}
    console.print_result(args, {"written": paths}, [f"Wrote {' and '.join(paths.values())}"])
