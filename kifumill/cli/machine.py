"""The commands that prepare and examine a machine."""

from typing import Annotated

import typer

from kifumill.cli.options import AsJson, one_gpu

commands = typer.Typer()


@commands.command()
def setup(
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Also CuPy, CUDA's libraries and ONNX Runtime for them.")
    ] = False,
    tensorrt: Annotated[bool, typer.Option("--tensorrt", help="All that, and TensorRT.")] = False,
    torch: Annotated[
        bool, typer.Option("--torch", help="Also PyTorch, the fastest on a GPU.")
    ] = False,
    cuda: Annotated[
        int | None,
        typer.Option(
            metavar="12|13",
            min=12,
            max=13,
            help="The CUDA of --gpu. Default: by the driver, and 12 where there is none.",
        ),
    ] = None,
) -> None:
    """Add Chainer to this Python environment, and compile the kernels."""
    from kifumill.machine.install import install_chainer, install_gpu_runtime, install_torch
    from kifumill_core.system.logs import start_logging

    start_logging()
    install_chainer()
    if gpu := gpu or tensorrt or cuda is not None:
        install_gpu_runtime(tensorrt, torch, cuda)
    elif torch:
        install_torch()
    from kifumill.machine.compiling import (
        compile_all_kernels,  # it loads what has just been installed
    )

    compile_all_kernels()
    print("kifumill is set up." + " Check it with `kifumill doctor --gpu 0`." * gpu)


@commands.command()
def doctor(
    gpu: Annotated[
        int | None, one_gpu("Also check each back end's answers there; -1 is the CPU.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Report the driver, CUDA, cuDNN, CuPy and providers, with a fix for what is missing.

    The exit status is 1 if something is broken, and not merely missing.
    """
    import itertools
    import json

    from kifumill.machine.diagnosis import examine_machine, try_back_ends

    findings = []
    for finding in itertools.chain(examine_machine(), () if gpu is None else try_back_ends(gpu)):
        findings.append(finding)
        if not as_json:
            print(f"{finding.state:8}{finding.subject:23}{finding.detail}", flush=True)
            if finding.fix:
                print(f"{'':31}fix: {finding.fix}")
    if as_json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    if any(finding.state == "broken" for finding in findings):
        raise typer.Exit(1)
