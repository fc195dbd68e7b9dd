from refinecap.commands.caption import _list_image_files
from tests.datasets.samples import write_fake_images


def test_caption_lists_linked_directories_and_heic_files(tmp_path):
    write_fake_images(tmp_path, ["photos/a.HEIC", "photos/.b.jpg", "photos/c.txt", "other/d.avif"])
    photos = tmp_path / "photos"
    (photos / "linked").symlink_to(tmp_path / "other")
    (photos / "cycle").symlink_to(photos)
    assert _list_image_files(photos) == [photos / "a.HEIC", photos / "linked/d.avif"]
