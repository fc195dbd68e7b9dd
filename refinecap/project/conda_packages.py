"""Install the two Python packages that conda-forge has and PyPI lacks, without dependencies.

A conda install would pin Python and replace PyPI's PyTorch and spaCy.
"""

import asyncio
import shutil
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

import click
from rattler import Client, Gateway
from rattler.package_streaming import download_and_extract

from refinecap.console import Command, log_message
from refinecap.errors import UserError

# detectron2's Python files are the same on every platform, and its extension module is not used.
_MATCH_SPECS = {
    "detectron2": "detectron2 ==0.6 cpu_py312hb2e3543_17",
    "en_core_web_sm": "spacy-model-en_core_web_sm ==3.8.0",
}


async def _download_package(match_spec: str, channel: str, output_directory: Path) -> None:
    subdirs = await Gateway().query([channel], ["linux-64", "noarch"], [match_spec], False)
    records = [record for subdir in subdirs for record in subdir]
    if not records:
        raise LookupError("the channel has no such package")
    await download_and_extract(Client(), records[0].url, output_directory, records[0].sha256)


def install_package(name: str, channel: str, site_packages: Path) -> None:
    # Extract on the target file system, so that the package appears by one atomic rename.
    with tempfile.TemporaryDirectory(dir=site_packages) as temporary:
        try:
            asyncio.run(_download_package(_MATCH_SPECS[name], channel, Path(temporary)))
        except Exception as error:  # rattler's exceptions share no base class
            raise UserError(
                f"Cannot download {_MATCH_SPECS[name]} from {channel}: {error}. Check the network, "
                "or set REFINECAP_CONDA_CHANNEL to a mirror's URL. Then run "
                "`python -m refinecap.project.conda_packages`."
            ) from error
        (package,) = Path(temporary).glob(f"**/site-packages/{name}")
        for extension_module in package.glob("*.so"):
            extension_module.unlink()
        # spaCy finds pipelines by their metadata. detectron2's would make pip report conflicts.
        for metadata in package.parent.glob("en_core_web_sm-*.dist-info"):
            shutil.copytree(metadata, site_packages / metadata.name, dirs_exist_ok=True)
        package.rename(site_packages / name)


@click.command(cls=Command)
@click.option("--channel", default="conda-forge", envvar="REFINECAP_CONDA_CHANNEL")
def main(channel: str) -> None:
    """Install detectron2 and spaCy's English pipeline into this environment, where missing."""
    messages = []
    for name in _MATCH_SPECS:
        spec = find_spec(name)
        if spec is None or spec.origin is None:  # a namespace package, such as a clone's directory
            try:
                install_package(name, channel, Path(sysconfig.get_path("purelib")))
                log_message(f"Installed {name}.")
            except UserError as error:
                messages.append(str(error))
    if messages:
        raise UserError("\n".join(messages))


if __name__ == "__main__":
    main()
