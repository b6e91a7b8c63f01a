"""Check the GPU path on a real GPU, measure it beside stock PyTorch, and write a record. It needs no network.

    python scripts/gpu_check.py KIT [--out benchmarks/results/gpu.json]

KIT is what scripts/gpu_pack.py has packed or, where ttn-fast is installed, the `out/targets` of a run. A call ends
within 8 minutes. While parts are left it exits with status 3, and the same command goes on with them.
"""

import argparse
import os
import sys
import zipfile
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
sys.path[1:1] = [str(ROOT / "benchmarks"), str(ROOT)]  # the clone need not be installed


def unpack_missing(wheels: Path, site: Path) -> None:
    """For this call only. The machine keeps its own version of any that it has, and needs no pip."""
    for wheel in wheels.glob("*.whl"):
        if not any(metadata.distributions(name=wheel.name.partition("-")[0])):
            with zipfile.ZipFile(wheel) as files:
                files.extractall(site)
    sys.path.append(str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH"), str(site)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kit", type=Path)
    parser.add_argument("--device", default="cuda", help="`cpu` only tries this script's own logic, with --small")
    parser.add_argument("--small", action="store_true", help="tiny sizes, whose speeds mean nothing")
    parser.add_argument("--only", nargs="+", default=[], metavar="PART", help="run these, even if they have run before")
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    given = parser.parse_args()
    with TemporaryDirectory() as site:
        unpack_missing(given.kit / "wheels", Path(site))

        from checks import Bench, record

        from ttn_fast import InputError
        from ttn_fast.utils.devices import choose_device

        if unknown := set(given.only) - set(record.PARTS):
            parser.error(f"There is no part {min(unknown)}. Choose from {', '.join(record.PARTS)}.")
        targets = given.kit / "targets" if (given.kit / "targets").is_dir() else given.kit
        try:
            device = choose_device(given.device)
            bench = Bench(targets, device, Path(site), given.small or device.type == "cpu")
            statuses = record.check(bench, given.only, given.out)
        except InputError as error:
            parser.error(str(error))
    left, failed = ([name for name in statuses if statuses[name] == status] for status in ("left", "failed"))
    print(f"{given.out}: failed: {', '.join(failed) or 'none'}; left for the next call: {', '.join(left) or 'none'}.")
    sys.exit(3 if left else 1 if failed else 0)


if __name__ == "__main__":
    main()
