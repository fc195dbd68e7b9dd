from importlib.machinery import ModuleSpec

from click.testing import CliRunner

from refinecap.project import conda_packages


def test_namespace_package_is_missing_and_each_download_is_attempted(tmp_path, monkeypatch):
    async def fail_download(match_spec, channel, output_directory):
        raise ConnectionError("offline")

    monkeypatch.setattr(conda_packages, "find_spec", lambda name: ModuleSpec(name, None))
    monkeypatch.setattr(conda_packages, "_download_package", fail_download)
    monkeypatch.setattr(conda_packages.sysconfig, "get_path", lambda name: str(tmp_path))
    result = CliRunner().invoke(conda_packages.main)
    assert result.exit_code == 1
    assert result.stderr.count("REFINECAP_CONDA_CHANNEL") == 2
