"""An image that its decoder would refuse is found before the first batch."""

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from support.media import noise, picture, save_media

import streambatch as sb
from streambatch.cli import main

OPAQUE = picture(np.full((2, 2, 4), 255, np.uint8))
FRAMES = [Image.fromarray(noise(2, 2, 3)), Image.new("RGB", (2, 2))]
UNUSUAL = {
    "transparent": (picture(np.zeros((2, 2, 4), np.uint8)), True, sb.Image()),
    "frames": (picture(FRAMES[0], save_all=True, append_images=FRAMES[1:]), sb.Image(), sb.Image(None)),
    "deep_gray": (picture(noise(2, 2, dtype=np.uint16)), sb.Image(), True),
}


@pytest.mark.parametrize("form", ["a.tar", "hub.parquet", "folder"])
@pytest.mark.parametrize("measure", UNUSUAL)
def test_it_is_refused_at_once_and_both_remedies_work(tmp_path, form, measure):
    unusual, refusing, taking = UNUSUAL[measure]
    source = save_media(tmp_path / form, [{"png": OPAQUE}] * 5 + [{"png": unusual}])
    records = sb.Records(source, decode={"png": refusing})
    with pytest.raises(sb.DataError, match=rf"record 5 .*sb\.Image.*filter.*png\.{measure}") as error:
        sb.BatchStream(records, 1, transform=dict)
    rest = eval(str(error.value).rpartition(" with ")[2], {"records": records})
    assert len(list(sb.BatchStream(rest, 1))) == 5
    assert len(list(sb.BatchStream(sb.Records(source, decode={"png": taking}), 1))) == 6


@pytest.mark.parametrize("command", [["verify"], ["plan", "--batch-size", "2", "--length", "png"]])
def test_the_commands_find_no_fault_with_it(tmp_path, command):
    folder = save_media(tmp_path / "photos", [{"png": unusual} for unusual, _, _ in UNUSUAL.values()])
    result = CliRunner().invoke(main, [*command, str(folder)])
    assert result.exit_code == 0, result.output
