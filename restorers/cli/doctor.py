"""`attnzoo doctor`."""

from typing import Annotated, Any

from typer import Exit, Option

from restorers.cli import options

_CHECK = "Check every kernel and CUDA graph that the presets need again, and print a bug report."


def doctor(
    check: Annotated[bool, Option("--check", help=_CHECK)] = False,
    presets: Annotated[
        list[str] | None,
        Option("--preset", metavar="NAME", help="Check only this preset's. Repeatable."),
    ] = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Say which backends run here, why the others don't, and which kernels have failed."""
    import attnzoo
    from attnzoo.dispatch.verdicts import stored_verdicts
    from attnzoo.folders import data_root
    from restorers.devices import device_name, pick_device, versions
    from restorers.terminal import print_json

    chosen = pick_device(device)
    if check or presets:
        _check(chosen, presets, as_json)
        return
    facts = {**versions(), "device": device_name(chosen), "data_root": str(data_root())}
    status = attnzoo.backend_status(chosen)
    failed = {
        name: [f"{each.kernel} {each.fault}" for each in verdicts if each.fault]
        for name, verdicts in stored_verdicts(chosen).items()
    }
    if as_json:
        backends = {
            name: {"runs": why is None, "reason": why, "failed_kernels": failed.get(name, [])}
            for name, why in status.items()
        }
        print_json({**facts, "backends": backends})
        return
    for key, value in facts.items():
        print(f"{key.replace('_', ' '):10} {value}")
    print("\nBackends")
    for name, why in status.items():
        print(f"  {name:10} {'runs' if why is None else f'does not run: {why}'}")
        for line in failed.get(name, ()):
            print(f"  {'':10} not used: {line}")
    if any(failed.values()):
        print("\n`attnzoo doctor --check` checks them again.")


def _check(device: Any, presets: list[str] | None, as_json: bool) -> None:
    from restorers.checkup import check_device
    from restorers.terminal import print_json

    report = check_device(device, presets)
    if as_json:
        print_json(report._asdict())
    else:
        print(report.markdown())
    if report.faults:
        raise Exit(1)
