"""Builds the parts of /sys and /proc that describe GPUs, as the kernel documents them."""

VENDOR_IDS = {"nvidia": "0x10de", "amd": "0x1002", "intel": "0x8086"}
_GIGATRANSFERS = {1: "2.5", 2: "5.0", 3: "8.0", 4: "16.0", 5: "32.0"}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")


def link_files(current, best=None):
    files = {}
    for which, (generation, width) in {"current": current, "max": best or current}.items():
        files[f"{which}_link_speed"] = f"{_GIGATRANSFERS[generation]} GT/s PCIe"
        files[f"{which}_link_width"] = width
    return files


def add_card(root, vendor, driver, files=None, bus_id="0000:03:00.0", ports=(), node="renderD128"):
    """Returns its folder. `ports` holds the files of each bridge above it, the CPU's first."""
    path = root / "sys/devices/pci0000:00"
    for number, port in enumerate(ports):
        path /= f"0000:{number:02}:01.0"
        write(path, {"class": "0x060400"} | port)
    path /= bus_id
    identity = {"class": "0x030000", "vendor": VENDOR_IDS[vendor], "device": "0x744c"}
    write(path, identity | {"power/runtime_status": "active"} | (files or {}))
    _symlink(root / "sys/bus/pci/devices" / bus_id, path)
    if driver:
        (root / "sys/bus/pci/drivers" / driver).mkdir(parents=True, exist_ok=True)
        _symlink(path / "driver", root / "sys/bus/pci/drivers" / driver)
        (path / "drm" / node).mkdir(parents=True)
        _symlink(root / "sys/class/drm" / node, path / "drm" / node)
    return path


def open_node(root, pid, descriptor, fdinfo, node="renderD128"):
    process = root / f"proc/{pid}"
    text = "\n".join(f"{key}:\t{value}" for key, value in fdinfo.items())
    write(process, {"comm": "llama-server", f"fdinfo/{descriptor}": text})
    _symlink(process / f"fd/{descriptor}", f"/dev/dri/{node}")


def _symlink(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)
