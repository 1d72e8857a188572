"""The table of data formats, each of which has a module here. It imports none, so `--help` stays quick."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    reader: str  # "module.function". That takes (path, inputs) and returns a Source
    suffixes: tuple[str, ...] = ()  # of its files' names, which count where the contents do not tell
    contents: tuple[str, ...] = ()  # what `kind_of(path).format` is for its files
    is_text: bool = False  # then the reader takes (path, text, inputs), since a pipe can be read only once
    in_folders: bool = False  # whether --data-format may name it for a folder
    has_flag: bool = True  # whether --data-format may name it at all


READERS = {
    "hdf5": Format("hdf5.open_hdf5", (".h5", ".hdf5"), ("hdf5",)),
    "list": Format("lists.open_list", is_text=True),
    "directory": Format("folders.open_folder", in_folders=True),
    "csv": Format("armnn.open_csv", is_text=True),
    "numpy": Format("numpy_files.open_numpy", (".npy", ".npz"), ("npy", "zip"), in_folders=True),
    "images": Format(
        "record_files.open_image",
        (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"),
        in_folders=True,
    ),
    "raw": Format("record_files.open_file", (".bin", ".raw"), has_flag=False),
    "folder": Format("folders.open_folder", has_flag=False),
}
