"""`attnzoo doctor`."""

from restorers.cli import options


def doctor(device: options.Device = None, as_json: options.Json = False) -> None:
    """Say which backends run here, and why the others don't."""
    import attnzoo
    from restorers.data.sets import data_root
    from restorers.devices import device_name, pick_device, versions
    from restorers.terminal import print_json

    chosen = pick_device(device)
    facts = {**versions(), "device": device_name(chosen), "data_root": str(data_root())}
    status = attnzoo.backend_status(chosen)
    if as_json:
        backends = {name: {"runs": why is None, "reason": why} for name, why in status.items()}
        print_json({**facts, "backends": backends})
        return
    for key, value in facts.items():
        print(f"{key.replace('_', ' '):10} {value}")
    print("\nBackends")
    for name, why in status.items():
        print(f"  {name:10} {'runs' if why is None else f'does not run: {why}'}")
