import pytest

from streambatch.index import scan


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


@pytest.fixture
def scanned(monkeypatch):
    """The names of the files that have been indexed in this process."""
    names, scan_file = [], scan.scan_file

    def recording(file, advance, **options):
        names.append(file.location.name)
        return scan_file(file, advance, **options)

    monkeypatch.setattr(scan, "scan_file", recording)
    return names
